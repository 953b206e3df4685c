"""Calibration files that a browser sends. One waits in memory until a job takes it, and no route serves it."""

import re
from collections import OrderedDict
from hashlib import sha256
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from nybble.app.api.admission import Admission
from nybble.app.api.errors import ApiError
from nybble.app.hosting.library import NEEDS_KEY
from nybble.errors import RequestError

MAX_BYTES = 2**26  # calibration reads no more of a file
MAX_WAITING = 3
MAX_NAME_LENGTH = 60  # in characters, of up to four bytes each
TOO_LARGE = f"A calibration file may take {MAX_BYTES >> 20} MiB, and far less is enough. Send its first part."


class Upload(NamedTuple):
    place: str  # HASH/NAME. The name tells the kind of file, and the report gives it
    data: bytes


class Uploads:
    def __init__(self, may_manage: bool) -> None:
        self._may_manage, self._admission = may_manage, Admission(MAX_WAITING)
        self._waiting: OrderedDict[str, Upload] = OrderedDict()

    async def receive(self, request: Request) -> Response:
        """The body is the file."""
        data = bytearray()
        try:
            if not self._may_manage:
                raise RequestError(NEEDS_KEY, None, "permission_denied")
            with self._admission.body(data) as add:
                async for piece in request.stream():
                    add(piece)
                    if len(data) > MAX_BYTES:
                        raise RequestError(TOO_LARGE, None, "request_too_large")
        except ClientDisconnect:
            return Response(status_code=400)
        except RequestError as error:
            return ApiError.of(error).response(request.url.path)
        name = re.sub(r"[^\w.-]+", "-", request.query_params.get("name", ""))[-MAX_NAME_LENGTH:].lstrip(".-")
        place = f"{sha256(data).hexdigest()[:16]}/{name or 'text'}"
        self._waiting[place] = Upload(place, bytes(data))
        while len(self._waiting) > MAX_WAITING:
            self._waiting.popitem(last=False)
        return JSONResponse({"place": place})

    def take(self, sent: object) -> Upload:
        """`sent` is what quantize.js gives for the chosen file."""
        match sent:
            case {"place": str(place)} if place in self._waiting:
                return self._waiting.pop(place)
            case {"size": int(num_bytes)} if num_bytes > MAX_BYTES:
                raise RequestError(TOO_LARGE)
            case {"size": _}:
                raise RequestError("The calibration file did not arrive. If it has changed, choose it again.")
        raise RequestError("Choose a calibration file, or another kind of calibration text.")
