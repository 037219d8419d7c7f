"""The tests' helpers, one file for each job.

This file imports nothing, because some helpers, such as `driver`, must work without ucx_md.
"""
