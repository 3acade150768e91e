"""schemathesis, against the server's own OpenAPI description."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

EXAMPLES = int(os.environ.get("RAGCACHE_TEST_EXAMPLES", 10))


def test_no_request_gets_a_5xx(url, rag, monkeypatch):
    monkeypatch.setattr(rag.engine.prompts, "window", 200)  # or a random model would write thousands of tokens
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    for operation in operations:

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(st.one_of([operation.as_strategy(mode) for mode in GenerationMode]))
        def check(case):
            response = case.call_and_validate(checks=[not_a_server_error])
            assert b'"server_error"' not in response.content  # inside a stream, whose status was 200

        check()
