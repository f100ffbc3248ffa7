"""Views of the product from outside."""

import json
import re

from tests.support.quarantine import command


def printed(*arguments):
    code, output = command(*arguments)
    assert code == 0, output
    return output


def status(state):
    output = printed("status", "--json", "-", "--state-dir", state)
    return json.loads(output[output.index("{") :])  # A warning comes first if there is no state folder yet.


def incident(state, model):
    return json.loads(printed("incident", model, "--json", "-", "--state-dir", state))


def pick(entry, *keys):
    return {key: entry[key] for key in keys}


def cut_to(actual, expected):
    """`actual` with only the keys that `expected` has, at any depth, so that `==` gives a readable difference."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: cut_to(actual[key], value) for key, value in expected.items() if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(cut_to, actual, expected))
    return actual


def loads(triton):
    """The models that Triton has begun to load or unload since it started to listen."""
    log = triton.log().partition("Started GRPCInferenceService")[2]
    return [f"{verb.lower()} {name}" for verb, name in re.findall(r"Async(Load|Unload)\(\) '([^']*)'", log)]
