"""The CUDA driver's constants that the core's Python needs. md/cuda/driver.h has those for C."""

# Statuses.
OUT_OF_MEMORY, NOT_INITIALIZED, NOT_READY, NOT_SUPPORTED, CAPTURE_IMPLICIT = 2, 3, 600, 801, 906
OPERATING_SYSTEM, UNKNOWN = 304, 999
# The default streams. Handle 0 is one too.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
EVENT_NO_TIMING, EVENT_INTERPROCESS = 2, 4
# The types of a shareable handle.
HANDLE_FD, HANDLE_FABRIC = 1, 8
HANDLE_BYTES, UUID_BYTES = 64, 16
