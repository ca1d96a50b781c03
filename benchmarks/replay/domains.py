"""What is replayed: recorded conversations of an airline's support, or made-up ones about an issue tracker."""

import json
import random
from dataclasses import dataclass


@dataclass
class Domain:
    system: str
    tools: list[dict]
    """Each a `function` of Chat Completions."""
    reads: list[str]
    writes: list[str]
    conversations: list[list[dict]]
    record: tuple[str, str]
    """A read of one record, and its argument. A write changes only the record that it names, and every other read."""

    def tags(self):
        """The settings that say as much to the gateway."""
        name, argument = self.record
        tag = f"record:{{{argument}}}"
        others = [each for each in self.reads if each != name]
        settings = {name: {"cache_tags": [tag]}}
        for tool in self.tools:
            if tool["name"] in self.writes:
                own = [tag] if argument in tool["parameters"]["properties"] else []
                settings[tool["name"]] = {"invalidates": own + others}
        return settings


def airline(folder):
    tools = [each["function"] for each in json.loads((folder / "tools.json").read_text())]
    names = [each["name"] for each in tools]
    reads = [name for name in names if name.startswith(("get_", "search_", "list_"))]
    writes = [name for name in names if name not in (*reads, "think", "calculate")]
    conversations = [json.loads(line)["messages"] for line in (folder / "airline.jsonl").read_text().splitlines()]
    system = (folder / "system.md").read_text()
    return Domain(system, tools, reads, writes, conversations, ("get_reservation_details", "reservation_id"))


def tracker():
    """It has what the airline lacks: numeric ids, nested arguments, a constant, and a map whose keys are names."""
    text = {"type": "string"}
    number = {"type": "integer"}
    project = _object(owner=text, name=text)
    tools = {
        "list_issues": _object(project=project, state={"type": "string", "enum": ["open", "closed"]}),
        "get_issue": _object(project=project, number=number),
        "get_person": _object(email=text),
        "get_builds": _object(ids={"type": "array", "items": number}),
        "close_issue": _object(project=project, number=number),
    }
    functions = [{"name": name, "description": name, "parameters": schema} for name, schema in tools.items()]
    chance = random.Random(1)
    conversations = [_tracker_conversation(chance) for _ in range(40)]
    reads = [name for name in tools if name != "close_issue"]
    return Domain("You triage issues.", functions, reads, ["close_issue"], conversations, ("get_issue", "number"))


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def _tracker_conversation(chance):
    messages = []

    def word():
        return "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(4, 8)))

    def called(name, result, **arguments):
        call = {"id": f"call_{len(messages)}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "content": json.dumps(result)})

    def read_issue(number):
        author = f"{word()}@example.com"
        builds = chance.sample(range(10_000, 99_999), chance.randint(1, 3))
        issue = {"number": number, "title": word(), "author": {"email": author}, "checks": {word(): builds}}
        called("get_issue", issue, project=project, number=number)
        if chance.random() < 0.6:
            called("get_person", {"email": author, "team": word()}, email=author)
        if chance.random() < 0.6:
            called("get_builds", [{"id": each, "passed": True} for each in builds], ids=builds)

    project = {"owner": word(), "name": word()}
    numbers = chance.sample(range(100, 9999), chance.randint(2, 6))
    messages.append({"role": "user", "content": f"What is open in {project['owner']}/{project['name']}?"})
    listed = {"items": [{"number": each, "comments": chance.randint(0, 9)} for each in numbers]}
    called("list_issues", listed, project=project, state="open")
    for number in numbers[: chance.choice([0, 1, 1, 6])]:
        read_issue(number)
    messages.append({"role": "assistant", "content": "Those are the open ones."})
    named = chance.randrange(100, 9999)
    messages.append({"role": "user", "content": f"And #{named}? It was due in 2026."})
    read_issue(named)
    if chance.random() < 0.5:
        called("close_issue", {"number": named, "state": "closed"}, project=project, number=named)
        called("get_issue", {"number": named, "state": "closed"}, project=project, number=named)
    messages.append({"role": "assistant", "content": "Done."})
    return messages
