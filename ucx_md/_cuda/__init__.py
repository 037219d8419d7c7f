"""The CUDA driver, its constants, contexts and streams."""
