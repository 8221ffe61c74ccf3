"""The fields that the backend reads from Label Studio's requests and API responses. Other fields are ignored."""

from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, Field

Id = Annotated[int, Field(ge=0, lt=2**63)]  # the range of an SQLite integer


class Entity(BaseModel):
    id: Id


class Annotation(Entity):
    result: list[dict[str, Any]]  # required: an empty list means that the image has no objects
    was_cancelled: bool = False  # the task was skipped
    ground_truth: bool = False
    updated_at: AwareDatetime | None = None


class Task(Entity):
    data: dict[str, Any]


class AnnotatedTask(Task):
    annotations: list[Annotation]


class Project(Entity):
    label_config: str
    created_at: AwareDatetime | None = None

    @property
    def uid(self) -> str:
        """As in `/setup`. Ids alone repeat after Label Studio's database is recreated."""
        return f"{self.id}.{int(self.created_at.timestamp()) if self.created_at else 0}"


class SetupRequest(BaseModel):
    project: str = Field("", description="ID.CREATION_TIME", coerce_numbers_to_str=True)
    label_config: str = Field(alias="schema")
    access_token: str | None = Field(None, pattern=r"^[!-~]*$")


class PredictRequest(BaseModel):
    tasks: list[Task]
    label_config: str


class WebhookEvent(BaseModel):
    action: str
    project: Project | None = None
    annotation: Annotation | list[Annotation] | None = None  # created or updated
    task: Task | list[Task] | None = None  # of `annotation`
    annotations: list[Entity | Id] = []  # deleted
    tasks: list[Entity | Id] = []  # deleted, if `action` says so
