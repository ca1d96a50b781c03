"""A conversation's metadata is that user's who set it."""

import io
import json
import zipfile

import pytest

from tests.support.wire import respond

pytestmark = pytest.mark.slow


def exported_metadata(gateway, name):
    archive = zipfile.ZipFile(io.BytesIO(gateway.http.get(f"/api/users/{name}/export").content))
    return sorted(json.loads(archive.read(each))["topic"] for each in archive.namelist() if "metadata" in each)


def test_metadata_is_exported_and_erased_with_the_user_who_set_it(start, site):
    gateway = start()

    def set_topic(name, topic, path="/v1/conversations"):
        made = gateway.api("POST", path, {"metadata": {"topic": topic}}, headers={"x-user-id": name})
        return f"/v1/conversations/{made['id']}"

    set_topic("ann", "zebra alone")
    begun = set_topic("ann", "zebra begun")
    respond(gateway, conversation=begun.rpartition("/")[2], user="bob")
    changed = set_topic("ann", "zebra changed", set_topic("bob", "replaced"))
    bobs = set_topic("bob", "quokka", set_topic("ann", "zebra replaced"))

    assert exported_metadata(gateway, "ann") == ["zebra alone", "zebra begun", "zebra changed"]
    assert exported_metadata(gateway, "bob") == ["quokka"]
    gateway.api("DELETE", "/api/users/ann")

    assert site.traces("zebra") == []
    assert [gateway.api("GET", path)["metadata"] for path in (begun, changed, bobs)] == [{}, {}, {"topic": "quokka"}]
