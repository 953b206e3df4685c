"""Images that a browser has uploaded for its next message. No route serves one: a chat shows its previews inline."""

import asyncio
import base64
import io
import math
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256

from PIL import Image
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from nybble.app.api.admission import Admission
from nybble.app.api.errors import ApiError
from nybble.app.chat.images import ImageFile
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.chat.store import ChatImage
from nybble.errors import RequestError
from nybble.models.vision.processing import DECODING

MAX_UPLOADS = 8  # that are being decoded, or wait for that
MAX_WAITING_BYTES = 256 * 2**20  # of everyone's images that have not been sent yet
MAX_KEPT_BYTES = 4 * 2**20  # a larger file is kept as a JPEG, or forty photos would fill the store
MAX_KEPT_PIXELS = 2**24  # of that JPEG. No model's processor keeps more
PREVIEW_SIZE = (400, 400)


class Attachments:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._admission = manager, Admission(MAX_UPLOADS)
        self._waiting: OrderedDict[str, ChatImage] = OrderedDict()

    async def upload(self, request: Request) -> Response:
        """The body is the file. Only its sender learns the id."""
        data, name = bytearray(), request.query_params.get("name", "The image")[:200]
        try:
            (await self._manager.described()).image_prompts.check_count(1)
            with self._admission.body(data) as add:
                async for piece in request.stream():
                    add(piece)
                with self._admission.admit():
                    image = await asyncio.to_thread(chat_image, bytes(data), name)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return ApiError.of(error).response(request.url.path)
        self._waiting[upload_id := secrets.token_hex(16)] = image
        while sum(len(waiting.data) + len(waiting.preview) for waiting in self._waiting.values()) > MAX_WAITING_BYTES:
            self._waiting.popitem(last=False)
        return JSONResponse({"id": upload_id, "preview": image.preview})

    def find(self, upload_ids: Sequence[str]) -> list[ChatImage]:
        if not all(upload_id in self._waiting for upload_id in upload_ids):
            raise RequestError("An image of this message was refused or has expired. Attach it again.")
        return [self._waiting[upload_id] for upload_id in upload_ids]

    def forget(self, upload_ids: Sequence[str]) -> None:
        for upload_id in upload_ids:
            self._waiting.pop(upload_id, None)


def chat_image(data: bytes, name: str) -> ChatImage:
    file = ImageFile(data, name)
    with DECODING:
        image, kind = file.decode(), file.format
        if len(data) > MAX_KEPT_BYTES:
            scale = min(math.sqrt(MAX_KEPT_PIXELS / (image.width * image.height)), 1)
            image.thumbnail((int(image.width * scale), int(image.height * scale)))
            data, kind = _as_jpeg(image, quality=92), "JPEG"
        image.thumbnail(PREVIEW_SIZE)
    preview = f"data:image/jpeg;base64,{base64.b64encode(_as_jpeg(image, quality=80)).decode()}"
    return ChatImage(file=f"{sha256(data).hexdigest()}.{kind.lower()}", preview=preview, data=data)


def _as_jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality, comment=b"")  # the original's may not fit a JPEG
    return file.getvalue()
