"""The endpoints that Label Studio calls."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, Protocol

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from fsdet_ext.deploy.server.disconnects import cancel_on_disconnect
from fsdet_ext.deploy.server.inference import InferenceQueue
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.labeling_config import LabelingConfig, parse_labeling_config
from fsdet_ext.deploy.server.label_studio.messages import PredictRequest, SetupRequest, Task, WebhookEvent
from fsdet_ext.errors import FsdetError, format_list

log = logging.getLogger(__name__)

_CONCURRENT_TASK_COUNT = 8  # of one request; it bounds the number of fetched images in memory


class Learner(Protocol):
    """Trains on the annotations in the background."""

    @property
    def is_updating(self) -> bool: ...

    def register_project(self, project_id: int) -> None: ...

    def record_event(self, event: WebhookEvent) -> None:
        """Store the event durably."""


class LabelStudioBackend:
    """Without a `learner`, it only predicts."""

    def __init__(self, queue: InferenceQueue, client: LabelStudioClient, learner: Learner | None = None) -> None:
        self.learner = learner
        self._queue = queue
        self._client = client
        self._reported_missing_classes: list[str] = []

    def create_router(self) -> APIRouter:
        router = APIRouter(tags=["Label Studio"])
        router.post("/setup")(self.set_up_project)
        router.post("/predict")(self.predict_tasks)
        router.post("/webhook")(self.receive_event)
        return router

    async def set_up_project(self, body: SetupRequest) -> dict[str, str]:
        """Check a project's labeling config, and return the model's version. `hostname` is ignored."""
        config = self._parse_config(body.label_config)
        missing_classes = config.list_missing_classes(self._queue.model.predictor.classes)
        if missing_classes and missing_classes != self._reported_missing_classes:
            log.warning(
                "The labeling config has no label for %s, so Label Studio omits it", format_list(missing_classes)
            )
        self._reported_missing_classes = missing_classes
        if body.access_token:
            self._client.offer_token(body.access_token)
        project_id = body.project.partition(".")[0]
        if self.learner and project_id.isdecimal():
            self.learner.register_project(int(project_id))
        return {"model_version": self._queue.model.version}

    async def predict_tasks(self, body: PredictRequest, request: Request) -> dict[str, Any]:
        """Return a prediction for each task, or an empty list for one whose image cannot be fetched or decoded."""
        config = self._parse_config(body.label_config)
        with self._queue.admit_request():
            return {"results": await cancel_on_disconnect(request, self._predict_all(body.tasks, config))}

    def receive_event(self, body: WebhookEvent) -> dict[str, str]:
        """Store a created, updated or deleted annotation before the response, and train in the background."""
        if self.learner is None:
            return {"status": "ignored"}
        try:
            self.learner.record_event(body)
        except FsdetError as error:
            log.warning("A webhook was rejected: %s", error)
            raise
        return {"status": "ok"}

    def _parse_config(self, text: str) -> LabelingConfig:
        predictor = self._queue.model.predictor
        try:
            return parse_labeling_config(text, predictor.task, predictor.classes)
        except FsdetError as error:
            log.warning("%s", error)  # Label Studio shows only the status code
            raise

    async def _predict_all(self, tasks: Sequence[Task], config: LabelingConfig) -> list[Any]:
        semaphore = asyncio.Semaphore(_CONCURRENT_TASK_COUNT)

        async def predict_when_ready(task: Task) -> Any:
            async with semaphore:
                return await self._predict_task(task, config)

        async with asyncio.TaskGroup() as group:
            predictions = [group.create_task(predict_when_ready(task)) for task in tasks]
        return [prediction.result() for prediction in predictions]

    async def _predict_task(self, task: Task, config: LabelingConfig) -> Any:
        try:
            # Not asyncio's threads, which decode for every request: a slow Label Studio would block them.
            content = await run_in_threadpool(self._client.fetch_image, config.get_image_location(task.data), task.id)
            prediction = await self._queue.predict(content)
        except FsdetError as error:
            log.warning("No prediction for task %d. %s", task.id, error)
            return []  # Label Studio would store an empty prediction, and never ask again
        results, score = config.format_prediction(prediction.result, prediction.image_size)
        return {"result": results, "score": score, "model_version": prediction.model_version}
