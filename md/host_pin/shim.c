/* Makes and releases CUDA host pins. Each takes several quick driver calls besides the slow one,
 * and from Python those would add a twentieth to the cost of pinning 1 MiB. */
#include "api.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

enum { BUFFER_ID = 7, CAPTURE_RELAXED = 2 };
enum { INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_REGISTERED = 713 };

/* Each row has the member of `driver`, the driver's symbol, and the parameters. */
#define FUNCTIONS(F)                                                                               \
    F(pin, "cuMemHostRegister_v2", uintptr_t, size_t, unsigned)                                    \
    F(unpin, "cuMemHostUnregister", uintptr_t)                                                     \
    F(attributes, "cuPointerGetAttributes", unsigned, int *, void **, uintptr_t)                   \
    F(current, "cuCtxGetCurrent", uintptr_t *)                                                     \
    F(push, "cuCtxPushCurrent_v2", uintptr_t)                                                      \
    F(pop, "cuCtxPopCurrent_v2", uintptr_t *)                                                      \
    F(capture_mode, "cuThreadExchangeStreamCaptureMode", int *)

#define MEMBER(member, symbol, ...) int (*member)(__VA_ARGS__);
static struct { FUNCTIONS(MEMBER) } driver;
static bool loaded;

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    loaded = library;
#define RESOLVE(member, symbol, ...)                                                               \
    loaded = loaded && (*(void **)&driver.member = dlsym(library, symbol));
    FUNCTIONS(RESOLVE)
}

/* Sets `*id` to 0 if nothing is pinned at the address. */
static int read_id(uintptr_t address, uint64_t *id)
{
    *id = 0;
    return driver.attributes(1, (int[]){BUFFER_ID}, (void *[]){id}, address);
}

md_host_pin md_host_pin_make(uintptr_t address, size_t length, unsigned flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    md_host_pin pin = {.address = address};
    int mode = CAPTURE_RELAXED;
    pin.status = loaded ? driver.current(&pin.context) : NOT_FOUND;
    if (!pin.status)
        pin.status = pin.context ? driver.capture_mode(&mode) : INVALID_CONTEXT;
    if (pin.status)
        return pin;
    if (!(pin.status = driver.pin(address, length, flags)))
        read_id(address, &pin.id);
    driver.capture_mode(&mode);
    return pin;
}

int md_host_pin_release(md_host_pin pin)
{
    uint64_t id;
    uintptr_t current;
    int mode = CAPTURE_RELAXED;
    if (pin.status)
        return 0;
    int status = read_id(pin.address, &id);
    if (status || (pin.id && id != pin.id) || (status = driver.capture_mode(&mode)))
        return status;
    status = driver.current(&current);
    bool pushed = !status && current != pin.context && !(status = driver.push(pin.context));
    if (!status)
        status = driver.unpin(pin.address);
    if (pushed)
        driver.pop(&current);
    driver.capture_mode(&mode);
    return status == NOT_REGISTERED ? 0 : status; /* the pin is gone either way */
}
