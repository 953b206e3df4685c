"""Files that a browser has uploaded for its next message. No route serves one: a chat shows them inline."""

import asyncio
import base64
import io
import math
import re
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
from nybble.app.ui.chat.records import ChatImage, TextFile
from nybble.errors import RequestError
from nybble.files import decode_text
from nybble.models.vision.processing import DECODING

MAX_UPLOADS = 8  # that are being decoded, or wait for that
MAX_WAITING_BYTES = 256 * 2**20  # of everyone's files that have not been sent yet
MAX_KEPT_BYTES = 4 * 2**20  # a larger file is kept as a JPEG, or forty photos would fill the store
MAX_KEPT_PIXELS = 2**24  # of that JPEG. No model's processor keeps more
PREVIEW_SIZE = (400, 400)
MAX_FILES = 32  # of a message
MAX_TEXT_BYTES = 2**20
NOT_TEXT = re.compile(r"\A(%PDF-|\{\\rtf)|[\x00-\x06]")  # those two formats may be all ASCII


class Attachments:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._admission = manager, Admission(MAX_UPLOADS)
        self._waiting: OrderedDict[str, ChatImage | TextFile] = OrderedDict()

    async def upload(self, request: Request) -> Response:
        """The body is the file. Only its sender learns the id."""
        data, name = bytearray(), request.query_params.get("name", "The file")[:200]
        kind = request.headers.get("content-type", "")
        is_image = kind.startswith("image/") and not kind.startswith("image/svg")  # a model can read an SVG as text
        try:
            if is_image:
                self._check_sight(request.query_params.get("model", ""), 1)
            with self._admission.body(data) as add:
                async for piece in request.stream():
                    add(piece)
                    if not is_image and len(data) > MAX_TEXT_BYTES:
                        break
                with self._admission.admit():
                    file = await asyncio.to_thread(_read, bytes(data), name, is_image)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return ApiError.of(error).response(request.url.path)
        self._waiting[upload_id := secrets.token_hex(16)] = file
        while sum(map(_size, self._waiting.values())) > MAX_WAITING_BYTES:
            self._waiting.popitem(last=False)
        return JSONResponse({"id": upload_id, "preview": file.preview if isinstance(file, ChatImage) else None})

    def find(self, upload_ids: Sequence[str], model_name: str) -> tuple[list[ChatImage], list[TextFile]]:
        if len(upload_ids) > MAX_FILES:
            raise RequestError(f"A message may have {MAX_FILES} files.")
        if not all(upload_id in self._waiting for upload_id in upload_ids):
            raise RequestError("The server no longer has a file of this message. Remove it, and attach it again.")
        found = [self._waiting[upload_id] for upload_id in upload_ids]
        images = [file for file in found if isinstance(file, ChatImage)]
        self._check_sight(model_name, len(images))
        return images, [file for file in found if isinstance(file, TextFile)]

    def forget(self, upload_ids: Sequence[str]) -> None:
        for upload_id in upload_ids:
            self._waiting.pop(upload_id, None)

    def _check_sight(self, model_name: str, num_images: int) -> None:
        """Of a model that is not loaded, only the answer will tell."""
        for hosted in self._manager.loaded():
            if hosted.model and (model_name or self._manager.entry.name) in hosted.entry.listed_names:
                hosted.model.image_prompts.check_count(num_images)


def _read(data: bytes, name: str, is_image: bool) -> ChatImage | TextFile:
    return chat_image(data, name) if is_image else text_file(data, name)


def _size(file: ChatImage | TextFile) -> int:
    return len(file.data) + len(file.preview) if isinstance(file, ChatImage) else len(file.text)


def text_file(data: bytes, name: str) -> TextFile:
    if NOT_TEXT.search(decode_text(data, name, errors="replace")):
        raise RequestError(f"{name} is neither plain text nor an image. Save it as text, or paste its text.")
    if len(data) > MAX_TEXT_BYTES:
        raise RequestError(f"{name} is too large. A text file may take {MAX_TEXT_BYTES >> 20} MiB.")
    text = re.sub(r"\r\n?", "\n", decode_text(data, name, raises=RequestError))
    if not text.strip():
        raise RequestError(f"{name} is empty.")
    return TextFile(name=name, text=text)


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
