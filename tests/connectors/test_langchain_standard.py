"""langchain-tests' own suites, on real models."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests, RetrieversIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from langchain_ragcache import ChatRagCache, RagCacheRetriever
from ragcache import Document, RagCache
from tests.connectors.support import LARGE_MODEL, QUESTION, TEXTS, TOOL_TEMPLATE, large
from tests.support import SMALL_MODEL

pytestmark = pytest.mark.filterwarnings("ignore:ChatRagCache ignores")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with RagCache(tmp_path_factory.mktemp("small"), model=SMALL_MODEL) as rag:
        rag.upsert_many([Document("fares", TEXTS["fares.md"])])
        yield rag


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    with RagCache(tmp_path_factory.mktemp("large"), model=LARGE_MODEL, chat_template=TOOL_TEMPLATE) as rag:
        yield rag


class OnAModel:
    chat_model_class = ChatRagCache
    supports_model_override = False  # stored KV belongs to one model
    fixture, max_tokens = "small", 4

    @pytest.fixture(autouse=True)
    def _open(self, request):
        self.rag = request.getfixturevalue(self.fixture)

    @property
    def chat_model_params(self):
        return {"rag": self.rag}

    @property
    def standard_chat_model_params(self):
        return super().standard_chat_model_params | {"max_tokens": self.max_tokens}


class TestUnit(OnAModel, ChatModelUnitTests):
    pass


class TestChat(OnAModel, ChatModelIntegrationTests):
    has_tool_calling = has_structured_output = False  # the model's own template has no tools

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}

    def invoke_with_cache_read_input(self, *, stream=False):
        model = ChatRagCache(rag=self.rag, policy="block", max_tokens=1, streaming=stream)
        message = model.invoke(f"{self.rag.search(QUESTION, 1)[0].text}\n\n{QUESTION}")
        assert message.usage_metadata["input_token_details"]["cache_read"] > 100
        return message


@large
class TestChatWithTools(OnAModel, ChatModelIntegrationTests):
    fixture, max_tokens = "with_tools", 64


class TestRetriever(RetrieversIntegrationTests):
    retriever_constructor = RagCacheRetriever
    retriever_query_example = QUESTION

    @pytest.fixture(autouse=True)
    def _open(self, small):
        self.rag = small

    @property
    def retriever_constructor_params(self):
        return {"rag": self.rag}


class TestWrappingRetriever(TestRetriever):
    @property
    def retriever_constructor_params(self):
        return {"rag": self.rag, "retriever": RagCacheRetriever(rag=self.rag)}
