"""The endpoints that run a model, and which models are for them."""

from collections.abc import Mapping

from ...core.config import ModelConfig
from ...core.errors import NotFound
from ...core.openai_task import OpenAiTask, openai_task
from ..calls import Call
from ..registry_cache import RegistryCache
from .completions import ChatCompletion, Completion
from .embeddings import Embeddings
from .errors import BadParameter, UnknownModel
from .fields import Json
from .translation import Translation

ENDPOINTS: Mapping[str, type[Translation]] = {
    "/v1/embeddings": Embeddings,
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
}


class OpenAiModels:
    """Finds models and their OpenAI tasks. A task is cached until its configuration changes."""

    def __init__(self, registry: RegistryCache) -> None:
        self._registry = registry
        self._tasks: dict[str, tuple[ModelConfig, OpenAiTask | None]] = {}

    async def names(self) -> list[str]:
        models = (await self._registry.current()).models
        return [name for name, config in models.items() if self.task_of(config)]

    async def find(self, name: str) -> ModelConfig:
        try:
            config = await self._registry.model(name, None)
        except NotFound as error:
            raise UnknownModel(error) from None
        self.require_task(config)
        return config

    def require_task(self, config: ModelConfig, endpoint: str | None = None) -> OpenAiTask:
        """Raises `BadParameter` unless the model is for this endpoint, or with None, for any."""
        if (task := self.task_of(config)) is None:
            raise UnknownModel(
                f"{config} is not served by the OpenAI API; it needs `batchline.openai` in its "
                "configuration, or only `text_input` as a required input and `text_output`"
            )
        if endpoint and task.name != ENDPOINTS[endpoint].task_name:
            raise BadParameter("model", f"{config} is not for {endpoint}; its task is {task.name}")
        return task

    def translate(self, endpoint: str, blank: Call, body: Json) -> Translation:
        return ENDPOINTS[endpoint](blank, self.require_task(blank.config, endpoint), body)

    def task_of(self, config: ModelConfig) -> OpenAiTask | None:
        """None for a model that the OpenAI API does not serve."""
        known = self._tasks.get(config.name)
        if known is None or known[0] is not config:
            try:
                known = config, openai_task(config)
            except ValueError:  # A later release has registered a task that this one cannot do.
                known = config, None
            self._tasks[config.name] = known
        return known[1]
