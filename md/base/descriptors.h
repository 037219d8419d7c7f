/* Keeps new descriptors off the numbers of standard input, output and error. */
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

/* Puts a placeholder on each of descriptors 0 to 2 that is closed. Call it before anything that may
 * open or receive a descriptor: on one of those numbers, it would get whatever the program prints.
 * Moving it afterwards would leave a moment for that, and a driver's cannot be moved at all.
 *
 * Reading or writing a placeholder fails with EBADF, as before, and `exec` closes it. */
static inline void md_fill_standard_descriptors(void)
{
    /* Every pin comes here, so ask about all three in one call first. */
    struct pollfd all[] = {{.fd = STDIN_FILENO}, {.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}};
    if (poll(all, 3, 0) >= 0 && !((all[0].revents | all[1].revents | all[2].revents) & POLLNVAL))
        return;
    for (int number = 0; number <= STDERR_FILENO; number++) {
        int placeholder = fcntl(number, F_GETFD) < 0 ? open("/dev/null", O_PATH | O_CLOEXEC) : -1;
        if (placeholder > STDERR_FILENO) /* another thread took the number first */
            close(placeholder);
    }
}
