"""NVML's return codes, and the exception that makes a simulated call return one."""

from enum import IntEnum


class Code(IntEnum):
    """An NVML return code other than success."""

    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23
    VERSION_MISMATCH = 25  # of a structure
    DEPRECATED = 26
    CUDA_NOT_READY = 802  # from cuInit
    UNKNOWN = 999


class CallRefused(Exception):
    """A simulated call's failure, with the code that it returns."""

    def __init__(self, code: int) -> None:
        super().__init__(Code(code).name)
        self.code = code


def require(condition: object, otherwise: Code) -> None:
    if not condition:
        raise CallRefused(otherwise)
