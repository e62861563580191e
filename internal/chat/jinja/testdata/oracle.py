"""Render templates from stdin with Jinja2, set up as for chat templates; null marks an error."""

import datetime
import json
import sys

from jinja2 import ext, nodes, sandbox


class Generation(ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def render(env, source, variables):
    try:
        return env.from_string(source).render(variables)
    except Exception:
        return None


def main():
    job = json.load(sys.stdin)
    env = sandbox.ImmutableSandboxedEnvironment(
        extensions=[Generation, ext.loopcontrols], trim_blocks=True, lstrip_blocks=True
    )
    env.filters["tojson"] = tojson
    env.globals["strftime_now"] = datetime.datetime.fromisoformat(job["now"]).strftime
    json.dump([render(env, source, job["variables"]) for source in job["templates"]], sys.stdout)


main()
