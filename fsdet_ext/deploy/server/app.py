"""The FastAPI application: `/health`, `/v1/predict` and the OpenAPI page."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from fsdet_ext.deploy.server.access import STATIC_PATH, AccessMiddleware
from fsdet_ext.deploy.server.disconnects import cancel_on_disconnect
from fsdet_ext.deploy.server.inference import InferenceQueue, QueueFullError
from fsdet_ext.deploy.server.label_studio.backend import LabelStudioBackend
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.version import __version__

_UPLOAD_TIMEOUT = 60  # seconds; a stalled upload occupies a position in the queue
_IMAGE_BODY = {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
_ERROR_DESCRIPTIONS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not a single image, or has too many pixels"},
    413: {"description": "The body is over the size limit"},
    422: {"description": "A parameter is invalid"},
    503: {"description": "The queue is full"},
}


class Detection(BaseModel):
    label: str
    score: float
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2 in pixels of the upright image")


class DetectionRecord(BaseModel):
    image: str
    detections: list[Detection] = Field(description="By descending score")


class ClassificationRecord(BaseModel):
    image: str
    label: str | None = Field(description="Null for the unknown class")
    score: float


def create_app(
    queue: InferenceQueue, max_body_bytes: int, token: str | None = None, backend: LabelStudioBackend | None = None
) -> FastAPI:
    """Return the application. Its lifespan runs the model's thread."""

    @asynccontextmanager
    async def run_model_thread(app: FastAPI) -> AsyncIterator[None]:
        with queue.run_model_thread():
            yield

    app = FastAPIOffline(  # the page loads nothing from a CDN
        title="fsdet serve",
        version=__version__,
        redoc_url=None,
        static_url=STATIC_PATH,
        lifespan=run_model_thread,
        max_body_size=max_body_bytes,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],  # the page's Authorize button
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.add_middleware(AccessMiddleware, token=token)
    _add_error_handlers(app)
    has_boxes = queue.model.predictor.task == "detection"

    @app.get("/", include_in_schema=False)
    async def redirect_to_documentation() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/health", summary="Get the server's status")
    async def get_health(request: Request) -> dict[str, Any]:
        """If the server has a token, a request without it gets only `status`."""
        health: dict[str, Any] = {"status": "UP"}
        if request.state.is_authorized:
            model = queue.model
            health |= {"task": model.predictor.task, "classes": model.predictor.classes}
            health |= {"model_version": model.version, "request_count": queue.request_count}
            if backend and backend.learner:
                health["is_updating"] = backend.learner.is_updating
        return health

    @app.post(
        "/v1/predict",
        summary="Predict on one image",
        response_model=DetectionRecord if has_boxes else ClassificationRecord,
        responses=_ERROR_DESCRIPTIONS,
        openapi_extra={"requestBody": _IMAGE_BODY},
    )
    async def predict_image(
        request: Request,
        name: Annotated[str, Query(description="Returned as `image`; never opened")] = "image",
        score_threshold: Annotated[float | None, Query(ge=0, le=1, description="By default the server's")] = None,
    ) -> JSONResponse:
        """The body is an image file. The response is its record in `predictions.json`."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            message = "The body must be the image file itself, not a form. With curl, use --data-binary @FILE."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        with queue.admit_request():
            content = await _read_body(request)
            prediction = await cancel_on_disconnect(request, queue.predict(content, score_threshold))
        record = {"image": name} | ({"detections": prediction.result} if has_boxes else prediction.result)
        return JSONResponse(record, headers={"X-Model-Version": prediction.model_version})

    if backend:
        app.include_router(backend.create_router())
    return app


async def _read_body(request: Request) -> bytes:
    try:
        return await asyncio.wait_for(request.body(), _UPLOAD_TIMEOUT)
    except TimeoutError:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, f"The upload took over {_UPLOAD_TIMEOUT} seconds.") from None


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(FsdetError)
    @app.exception_handler(ClientDisconnect)
    async def report_bad_request(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, HTTPStatus.BAD_REQUEST)

    @app.exception_handler(QueueFullError)
    async def report_overload(request: Request, error: QueueFullError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE, {"Retry-After": "1"})

    @app.exception_handler(RequestValidationError)
    async def report_invalid_fields(request: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's handler would repeat the input, which may hold Label Studio's credentials."""
        problems = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()]
        return JSONResponse({"detail": format_list(problems)}, HTTPStatus.UNPROCESSABLE_ENTITY)
