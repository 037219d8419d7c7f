/* Loads libgdrapi at run time and finds its functions. */
#include "library.h"

#include <dlfcn.h>

#define FIND(name) (*(void **)&library->name = dlsym(handle, "gdr_" #name))

/* The library is never unloaded: it keeps process-wide state, and others may be using it. */
const char *library_load(struct library *library, const char *path)
{
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!(handle && FIND(open) && FIND(close) && FIND(pin_buffer) && FIND(unpin_buffer) &&
          FIND(map) && FIND(unmap) && FIND(get_info) && FIND(get_callback_flag) &&
          FIND(copy_to_mapping) && FIND(copy_from_mapping) && FIND(runtime_get_version) &&
          FIND(driver_get_version)))
        return dlerror();
    FIND(get_info_v2);
    FIND(pin_buffer_v2);
    FIND(map_v2);
    FIND(get_attribute);
    dlerror();
    return NULL;
}
