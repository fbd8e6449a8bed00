"""A compiled kernel, and its checksummed form on disk."""

import hashlib
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Cubin:
    image: bytes
    symbol: str
    shared_memory: int
    cuda_major: int  # This is the compiler's version, and so that of the oldest driver that loads the cubin.

    def to_bytes(self) -> bytes:
        """Returns the cubin as it is stored: the SHA-256 of the rest, a JSON header and the image, separated by
        newlines.
        """
        header = {"symbol": self.symbol, "shared_memory": self.shared_memory, "cuda_major": self.cuda_major}
        body = json.dumps(header).encode() + b"\n" + self.image
        return hashlib.sha256(body).hexdigest().encode() + b"\n" + body

    @staticmethod
    def from_bytes(data: bytes) -> "Cubin":
        checksum, _, body = data.partition(b"\n")
        if checksum != hashlib.sha256(body).hexdigest().encode():
            raise ValueError("its checksum does not match")
        header, _, image = body.partition(b"\n")
        return Cubin(image, **json.loads(header))
