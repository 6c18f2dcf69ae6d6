"""The plain data in a Java object stream: blocks of bytes, strings and arrays. No class is loaded."""

import numpy as np

MAGIC = b"\xac\xed\x00\x05"
NULL, REFERENCE, CLASS, STRING, ARRAY, SHORT_BLOCK, LONG_BLOCK, ENUM = b"\x70\x71\x72\x74\x75\x77\x7a\x7e"
FIRST_HANDLE = 0x7E0000
ELEMENTS = {"[B": "u1", "[I": ">i4", "[J": ">i8", "[F": ">f4", "[D": ">f8"}


class Cursor:
    """Big-endian values from bytes, in order. Reading past the end is a `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = memoryview(data), 0

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data) - self.at:
            raise ValueError("its data end too early")
        self.at += size
        return self.data[self.at - size : self.at]

    def integer(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size))

    def text(self) -> str:
        """Java's modified UTF-8, which holds a character past U+FFFF as two surrogates."""
        halves = str(self.take(self.integer(2)), "utf-8", "surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")

    def array(self, kind: np.dtype | str) -> np.ndarray:
        """A count, and that many values."""
        return np.frombuffer(self.take(self.integer() * np.dtype(kind).itemsize), kind)


class JavaStream(Cursor):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.handles: list[object] = []
        if self.take(4) != MAGIC:
            raise ValueError("it is not a Java object stream")

    def blocks(self) -> Cursor:
        """The raw data up to the next object, without the block headers that cut through it."""
        pieces = []
        while self.at < len(self.data) and self.data[self.at] in (SHORT_BLOCK, LONG_BLOCK):
            pieces.append(self.take(self.integer(4 if self.integer(1) == LONG_BLOCK else 1)))
        return Cursor(b"".join(pieces))

    def value(self, depth: int = 0) -> object:
        """The next object: None, a string, an array, or the name of a class or of an enum's constant."""
        tag = self.integer(1)
        if tag == NULL:
            return None
        if tag == REFERENCE:
            return self.handles[self.integer() - FIRST_HANDLE]
        if tag not in (STRING, CLASS, ARRAY, ENUM) or depth > 8:
            raise ValueError(f"byte {self.at - 1} starts no string or array")
        name = self.value(depth + 1) if tag in (ARRAY, ENUM) else self.text()
        handle = len(self.handles)
        self.handles.append(name)
        if tag == CLASS:
            self.take(12)  # version, flags, no fields, end of annotations
            self.value(depth + 1)  # superclass
        elif tag == ENUM:
            self.handles[handle] = self.value(depth + 1)
        elif tag == ARRAY and str(name) in ELEMENTS:
            self.handles[handle] = self.array(ELEMENTS[str(name)])
        elif tag == ARRAY:
            self.handles[handle] = [self.value(depth + 1) for _ in range(self.integer())]
        return self.handles[handle]
