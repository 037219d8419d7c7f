"""The parts of the soak test. `member` is each of its two processes."""
