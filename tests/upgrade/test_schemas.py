"""A public model's JSON Schema is part of the identity of a tool that returns it, so it must not drift."""

import json
import subprocess
import sys

PRINT_SCHEMAS = """
import json, pydantic, hermes_tasks
names = ["ApprovalRequest", "Event", "Proposal", "Result"]
adapters = {name: pydantic.TypeAdapter(getattr(hermes_tasks, name)) for name in names}
print(json.dumps({name: it.json_schema(mode="serialization") for name, it in adapters.items()}))
"""


def test_the_public_models_have_the_schemas_of_the_release(release, tmp_path):
    def schemas(*python):
        return json.loads(subprocess.check_output([*python, "-c", PRINT_SCHEMAS], cwd=tmp_path))

    assert schemas(sys.executable) == schemas(*release.python)
