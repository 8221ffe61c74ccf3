"""Keeps a `CorrectionStore` equal to the annotations in Label Studio."""

import logging
from collections.abc import Iterable, Sequence
from io import BytesIO

from pydantic import ValidationError

from fsdet_ext.datasets.media.decoding import open_image
from fsdet_ext.datasets.media.images import decode_rgb
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.labeling_config import parse_labeling_config
from fsdet_ext.deploy.server.label_studio.messages import (
    AnnotatedTask,
    Annotation,
    Entity,
    Project,
    Task,
    WebhookEvent,
)
from fsdet_ext.deploy.server.label_studio.store import Correction, CorrectionStore
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write

log = logging.getLogger(__name__)

_SUBMISSION_ACTIONS = ("ANNOTATION_CREATED", "ANNOTATIONS_CREATED", "ANNOTATION_UPDATED")
_DELETION_ACTIONS = ("ANNOTATIONS_DELETED", "TASKS_DELETED")


class CorrectionCollector:
    """`sync_projects` and `fetch_images` are slow, and belong to one thread. Any thread may call the others.

    Label Studio sends a webhook once, so each project is also synchronized through its API once per run.
    """

    def __init__(self, store: CorrectionStore, client: LabelStudioClient, task: str, classes: Sequence[str]) -> None:
        self.store = store
        self.unsynced_project_ids: set[int] = set()
        self._client = client
        self._task = task
        self._classes = classes
        self._known_project_ids: set[int] = set()
        self._warnings: set[str] = set()
        self._is_stopped = False
        for correction in store.list_corrections():
            self.request_sync(int(correction.project.partition(".")[0]))

    def request_sync(self, project_id: int, force: bool = False) -> bool:
        """Schedule a project's synchronization if it is the first of this run, or with `force`. Return whether."""
        if project_id in self._known_project_ids and not force:
            return False
        self._known_project_ids.add(project_id)
        self.unsynced_project_ids.add(project_id)
        return True

    def record_event(self, event: WebhookEvent) -> None:
        """Store what a webhook reports. It is on disk on return."""
        if event.action not in (*_SUBMISSION_ACTIONS, *_DELETION_ACTIONS):
            return
        if event.project is None:
            raise FsdetError("The webhook has no `project`. Turn on its `Send payload` setting.")
        if event.action in _DELETION_ACTIONS:
            self.store.remove_corrections(event.project.uid, _list_ids(event.annotations), _list_ids(event.tasks))
            return
        annotations = event.annotation if isinstance(event.annotation, list) else [event.annotation]
        tasks = event.task if isinstance(event.task, list) else [event.task]
        pairs = [
            (task, annotation) for task, annotation in zip(tasks, annotations, strict=False) if task and annotation
        ]
        if not len(pairs) == len(tasks) == len(annotations):
            raise FsdetError("The webhook needs `annotation`, and a `task` for each annotation.")
        self.store.add_corrections(self._build_corrections(event.project, pairs))

    def stop(self) -> None:
        """Make `fetch_images` return early."""
        self._is_stopped = True

    def sync_projects(self) -> None:
        """A project stays in `unsynced_project_ids` if this fails, or if a webhook changes the store meanwhile."""
        for project_id in self.unsynced_project_ids.copy():
            self.unsynced_project_ids.discard(project_id)
            revision = self.store.revision
            try:
                project = Project.model_validate(self._client.fetch_project(project_id))
                tasks = map(AnnotatedTask.model_validate, self._client.fetch_tasks(project_id))
                pairs = [(task, annotation) for task in tasks for annotation in task.annotations]
                if self.store.replace_project(project.uid, self._build_corrections(project, pairs), revision):
                    continue
            except (FsdetError, ValidationError) as error:
                self._warn_once(f"Could not fetch the annotations of project {project_id}: {error}")
            self.unsynced_project_ids.add(project_id)

    def fetch_images(self) -> tuple[list[Correction], int]:
        """Copy the missing images, and delete the unused ones.

        Return the corrections that have an image, and the number of those that do not. Skipped tasks are neither.
        """
        corrections = [item for item in self.store.list_corrections() if not item.annotation.was_cancelled]
        names = {correction.image_name for correction in corrections}
        for path in self.store.images_directory.glob("[0-9a-f]" * 16):
            if path.name not in names:
                path.unlink()
        available = [correction for correction in corrections if self._fetch_image(correction)]
        return available, len(corrections) - len(available)

    def _fetch_image(self, correction: Correction) -> bool:
        path = self.store.images_directory / correction.image_name
        if path.is_file() or self._is_stopped:
            return path.is_file()
        try:
            content = self._client.fetch_image(correction.image_location, correction.task_id)
            with open_image(BytesIO(content), "Its image") as decoder:
                decode_rgb(decoder)
        except FsdetError as error:
            self._warn_once(f"The annotation of task {correction.task_id} is stored, but not trained on yet. {error}")
            return False
        with atomic_write(path) as partial_path:
            partial_path.write_bytes(content)
        return True

    def _build_corrections(self, project: Project, pairs: Iterable[tuple[Task, Annotation]]) -> list[Correction]:
        config = parse_labeling_config(project.label_config, self._task, self._classes)
        corrections = []
        for task, annotation in pairs:
            try:
                location = config.get_image_location(task.data)
            except FsdetError as error:
                self._warn_once(f"Task {task.id} is left out. {error}")
                continue
            corrections.append(Correction(project.uid, task.id, location, project.label_config, annotation))
        return corrections

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def _list_ids(items: Iterable[Entity | int]) -> list[int]:
    return [item if isinstance(item, int) else item.id for item in items]
