import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.serve.clients import files


@pytest.mark.parametrize("name", ["empty", "taught", "text"])
def test_schemathesis_finds_no_server_error(name, serve):
    client, called = serve(name), set()
    schema = schemathesis.openapi.from_url(f"{client.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    # A real export takes seconds, so only the workspace with nothing to export gets those requests.
    operations = [one for one in operations if (one.path == "/export") == (name == "empty")]
    modes = [schemathesis.GenerationMode.POSITIVE] + [schemathesis.GenerationMode.NEGATIVE] * (name != "text")
    for operation in operations:
        for mode in modes:

            @settings(
                max_examples=6,
                deadline=None,
                derandomize=True,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode))
            def send(case):
                case.call_and_validate(checks=[schemathesis.checks.not_a_server_error, response_schema_conformance])
                called.add(case.path)

            if mode.is_positive or operation.query or operation.body:
                send()
    assert called == {operation.path for operation in operations} != set()


def test_a_real_answer_fits_the_spec(client):
    schema = schemathesis.openapi.from_url(f"{client.url}/openapi.json")
    reply = client.post("/predict?explain=2&keep_going=true", files=[*files("apple", 1), ("files", b"broken")])
    assert reply.status_code == 200
    reply.request.read()
    assert schema["/predict"]["POST"].is_valid_response(reply)
