"""Turns what callers pass into the library's tensors, and its results into arrays."""

from typing import Any

import numpy as np

from propfan import _arguments, _native
from propfan._error import Error
from propfan._types import DTYPES, STRING, TYPE_NUMBERS, WIDENED, Array, Shape

DLPACK_CUDA = 2


class Tensor:
    """A finished result in GPU memory. Any DLPack consumer, such as `torch.from_dlpack`, takes it with no copy."""

    __module__ = "propfan"
    __slots__ = ("_tensor",)

    def __init__(self, tensor: _native.Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> Shape:
        """Its elements are dense, with the last axis innermost."""
        return self._tensor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """A type of NumPy or `ml_dtypes`."""
        return DTYPES[self._tensor.type]

    @property
    def device(self) -> str:
        """Such as "cuda:0"."""
        return f"cuda:{self._tensor.gpu}"

    def numpy(self) -> Array:
        """A copy on the host."""
        return to_array(self._tensor.to_host())

    def record_stream(self, stream: object) -> None:
        """Keeps later runs from using its memory while work on `stream` may still read it after it is dropped.

        `from_dlpack` does this for the stream that is current. PyTorch's own `record_stream` has no effect on memory
        that PyTorch did not allocate.
        """
        self._tensor.record_stream(_arguments.stream_handle(stream))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CUDA, self._tensor.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # The tensor is finished, so no stream has anything to wait for.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a propfan.Tensor is shared where it lies; numpy() copies it to the host")
        # -1 stands for a stream that the consumer does not name.
        self._tensor.record_stream((stream or 0) % 2**64)
        return self._tensor.to_dlpack(max_version is not None and max_version[0] >= 1)

    def __repr__(self) -> str:
        return f"propfan.Tensor(shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


def to_array(tensor: _native.Tensor) -> Array:
    number = tensor.type
    if number == STRING:
        return np.array(tensor.strings(), dtype=object).reshape(tensor.shape)
    if 0 in tensor.shape:
        return np.empty(tensor.shape, DTYPES[number])
    if number in WIDENED:
        return np.ndarray(tensor.shape, WIDENED[number], tensor).astype(DTYPES[number])
    return np.ndarray(tensor.shape, DTYPES[number], tensor)


def to_result(value: _native.Tensor | list[_native.Tensor] | None) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [to_result(tensor) for tensor in value]
    return to_array(value) if value.gpu < 0 else Tensor(value)


def borrow_input(name: str, value: object, dtype: np.dtype[Any] | None, stream: int = 0) -> _native.Borrowed:
    """Arrays and tensors keep their type; plain Python values take `dtype`, the model's."""
    try:
        if isinstance(value, np.ndarray | np.generic):
            return _borrow_array(np.asarray(value))
        if hasattr(value, "__dlpack__"):
            return _borrow_foreign(value, stream)
        if isinstance(value, list | tuple | int | float | str | bytes):
            return _borrow_array(_from_plain(value, dtype))
        raise TypeError(f"expected a NumPy array or a DLPack tensor, got {type(value).__name__}")
    except (Error, TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise Error("invalid_input", f"input '{name}': {error}") from None


def borrow_output(name: str, buffer: object, stream: int) -> _native.Borrowed:
    """Never copies, since the result must land in the caller's own memory."""
    try:
        if isinstance(buffer, np.ndarray):
            number = TYPE_NUMBERS.get(buffer.dtype, STRING)
            if number == STRING or not (buffer.flags.c_contiguous and buffer.flags.aligned):
                raise TypeError(f"expected a dense array of numbers, got {buffer.dtype} with strides {buffer.strides}")
            borrowed = _native.borrow_array(buffer, number)
        elif hasattr(buffer, "__dlpack__"):
            borrowed = _borrow_foreign(buffer, stream)
        else:
            raise TypeError(f"expected a NumPy array or a DLPack tensor, got {type(buffer).__name__}")
        if borrowed.read_only:
            raise TypeError("expected a buffer to write to, got a read-only one")
    except (Error, TypeError, ValueError, BufferError, RuntimeError) as error:
        raise Error("invalid_input", f"output '{name}': {error}") from None
    return borrowed


def _borrow_foreign(tensor: object, stream: int) -> _native.Borrowed:
    if isinstance(tensor, Tensor):
        tensor._tensor.record_stream(stream)
        return _native.borrow_tensor(tensor._tensor)
    # PyTorch can negate a tensor by setting a flag, which DLPack does not carry.
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        raise TypeError("expected a tensor whose memory holds its values, got a negated view; call resolve_neg()")
    try:
        return _native.borrow_dlpack(tensor, stream)
    except RuntimeError as error:
        raise TypeError(str(error).partition("\n")[0]) from None  # PyTorch appends its C++ stack


def _borrow_array(array: Array) -> _native.Borrowed:
    if array.dtype.kind in "OUST":
        strings = array.ravel().tolist()
        for item in strings:
            if not isinstance(item, str | bytes):
                raise TypeError(f"expected an array of objects to hold str or bytes, got {type(item).__name__}")
        return _native.borrow_strings(strings, array.shape)
    number = TYPE_NUMBERS.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if number is None:
        raise TypeError(f"expected booleans, integers, real numbers or strings, got {array.dtype}")
    array = np.asarray(array, WIDENED.get(number, DTYPES[number]), order="C")
    return _native.borrow_array(array if array.flags.aligned else array.copy(), number)


def _from_plain(value: object, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None or dtype.kind == "O":
        return np.array(value, dtype)
    natural = np.array(value)
    # Rounding to a float type is what the caller means; dropping a fraction or parsing text is not.
    allowed = "b" if dtype.kind == "b" else "biu" if "int" in dtype.name else "biuf"
    if natural.size and natural.dtype.kind not in allowed:
        raise TypeError(f"expected values of type {dtype}, got {natural.dtype}")
    return np.array(value, dtype)
