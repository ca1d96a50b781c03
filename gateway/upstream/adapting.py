"""Finding the request that a model accepts: which API, and which cures. What worked is remembered for that model.

All callers share what is learnt, so cures are tried one at a time, and one that did not help is forgotten. A refusal of
one value holds for that value, and a refusal of a sampling field holds for the same effort and kind of thinking. Where
the words are new to the gateway but name a sampling field, an effort, `stop` or a tier, it tries without that field,
and remembers this for requests with the same settings.

What a provider may refuse, and what the gateway then does:

- Tools on Chat, naming `/v1/responses`: moves the model to Responses, unless `apis` leaves that out. Failing that, it
  sends `reasoning_effort: none`, and warns once.
- `max_tokens`, or `max_completion_tokens`: uses the other name.
- History with no `reasoning_content` (DeepSeek), no thought signature (Gemini), long call ids or foreign fields
  (Mistral, Groq): gives it what it demands.
- Reasoning that has gone stale, as after trimming or a change of tools: leaves the earlier reasoning out, for this
  conversation.
- A field that only tunes the reply: `temperature`, `top_p`, a penalty, `seed`, an effort and the like: leaves it out,
  or uses the nearest value that the refusal allows. A value that no model takes stays a 400.
- `stop`: cuts the text itself, and hangs up on a stream. `gateway.stop_sequence`, or Messages' own field, says which
  one matched.
- A kind of `thinking`, or a `max_tokens` that is too high: uses the kind that the model has, or the limit that was
  named. A limit that depends on the prompt is not remembered.
- The `developer` role; `stream_options`: sends `system`; estimates the usage. `developer_role` and `stream_usage` say
  so beforehand.
- A prompt that is too long: cuts the history to 60% and tries once more.
- A call made under `tool_choice: none`: asks once more, without tools. So it does where the provider lets the call
  through.
- A forced `tool_choice` while the model thinks: answers 400, with the cause.
- A call that the model wrote badly (Groq's `tool_use_failed`): asks again at once.
"""

import logging

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.prompt import Prompt
from gateway.dialects import DIALECTS, Destination, Dialect, faults, tuning
from gateway.dialects.cures import Body, Cure, cures_for, without
from gateway.dialects.fields import CannotCarryError
from gateway.errors import BadRequestError, UpstreamError
from gateway.upstream.client import Habits, Upstream

log = logging.getLogger("toolway")

_MOST_CURES = 24  # for one API, since a cure can be named by a refusal's own words
_MOST_MISSES = 2  # one failure may be that request's fault, or that moment's


class _Sent(Struct):
    dialect: Dialect
    body: Body
    uncured: Body
    prompt: Prompt | None
    """None for a client's request, whose fields stay as they are."""
    has_our_history: bool = True

    def may_take(self, cure: Cure) -> bool:
        return bool(self.prompt or cure.on_relay or (cure.on_history and self.has_our_history))


class Adapter:
    """For one call, at one upstream. Each cure, and each API, is tried once."""

    changed: tuple[str, ...] = ()
    """The fields of the latest request that did not go as they were given."""
    _sent: _Sent | None = None
    _was_refused = False
    _tried_apis: tuple[str, ...] = ()
    _passed_over: tuple[str, ...] = ()
    _last_resorts: tuple[tuple[str, Cure], ...] = ()
    _unproven: tuple[str, ...] = ()
    """The cures that a refusal has still named after they were applied."""

    def __init__(self, upstream: Upstream, model: str) -> None:
        self._upstream = upstream
        self._model = model
        self._known = upstream.habits_of(model)
        self._apis, self._cures, self._guess, self._misses = self._known

    @property
    def drops_reasoning(self) -> bool:
        return bool(self._cures) and any(cure.drops_reasoning for _, cure in self._cures)

    def write(self, prompt: Prompt) -> tuple[Dialect, Body]:
        dialect, body, self.changed = self._first_that_carries(prompt, self._apis_left)
        return dialect, self._cure(_Sent(dialect, body, body, prompt))

    def mend(self, dialect: Dialect, body: Body, *, has_our_history: bool) -> Body:
        """For a client's request. `has_our_history`: the gateway has put its messages together."""
        return self._cure(_Sent(dialect, body, body, None, has_our_history))

    def adapt(self, error: UpstreamError) -> bool:
        """Whether the next request will differ, in a way that may mend this failure.

        One cure is tried at a time. A refusal can quote a client, whose words then name cures that the model does not
        need, and those must not be learnt for everyone along with the one that helped.
        """
        if (sent := self._sent) is None:
            return False
        self._was_refused = True
        cures = self._new_cures(sent, error)
        if harmless := tuple((api, cure) for api, cure in cures if not cure.is_last_resort):
            self._cures += harmless[:1]
            return True
        if sent.prompt is None:
            return False
        if faults.names_responses(error) and self._move_to("responses", sent.prompt):
            self._last_resorts = cures
            return True
        self._cures += cures
        return bool(cures) or self._leave(sent.dialect.name, sent.prompt, error)

    def remember(self) -> None:
        """After a success. Only that shows that the changes were the right ones."""
        if not (self._was_refused or self._guess):
            return
        if self._sent and self._sent.dialect.name == self._guess:
            self._guess = None
            self._misses = 0
        if Habits(self._apis, self._cures, self._guess, self._misses) == self._known:
            return
        model = self._model
        name = self._upstream.name
        before = self._upstream.habits_of(model)
        known = {(api, cure.name) for api, cure in before.cures}
        proven = [(api, cure) for api, cure in self._cures if cure.lasting and cure.name not in self._unproven]
        learnt = tuple((api, cure) for api, cure in proven if (api, cure.name) not in known)
        for _, cure in learnt:
            level = logging.WARNING if cure.is_last_resort else logging.INFO
            log.log(level, "The model %r of the upstream %r needs this: %s", model[:200], name, cure.name)
        if self._apis[0] != before.apis[0] and not self._guess:
            log.info("The model %r of the upstream %r is reached by the %s API", model[:200], name, self._apis[0])
        configured = self._upstream.first_habits.cures
        newest = (before.cures[len(configured) :] + learnt)[-_MOST_CURES:]
        self._upstream.learn(model, Habits(self._apis, configured + newest, self._guess, self._misses))

    @property
    def _apis_left(self) -> tuple[str, ...]:
        if not self._passed_over:
            return self._apis
        return tuple(each for each in self._apis if each not in self._passed_over)

    def _first_that_carries(self, prompt: Prompt, apis: tuple[str, ...]) -> tuple[Dialect, Body, tuple[str, ...]]:
        """Where none carries all of the prompt, it goes without the fields that only tune it. Those are returned."""
        to = Destination(self._model, self._upstream.windows.as_known(self._model).tokens)
        problems = []
        for api in apis:
            dialect = DIALECTS[api]
            try:
                body = dialect.write_request(prompt, to)
            except CannotCarryError as problem:
                problems.append(problem)
                continue
            if own := prompt.own_fields.get(api):
                body = {name: value for name, value in (body | dict(own)).items() if value is not None}
            return dialect, body, ()
        if name := next((each.param for each in problems if each.param in tuning.FIELDS["chat"]), None):
            plainer = replace(prompt, fields=without(dict(prompt.fields), name))
            dialect, body, left_out = self._first_that_carries(plainer, apis)
            return dialect, body, (name, *left_out)
        raise BadRequestError(
            f"The upstream {self._upstream.name!r} cannot take {problems[0].what}: "
            f"its APIs ({', '.join(apis)}) have no place for it.",
            param=problems[0].param,
            code=CannotCarryError.code,
        )

    def _can_carry(self, prompt: Prompt, apis: tuple[str, ...]) -> bool:
        try:
            return bool(apis and self._first_that_carries(prompt, apis))
        except BadRequestError:
            return False

    def _cure(self, sent: _Sent) -> Body:
        for api, cure in self._cures:
            if api == sent.dialect.name and sent.may_take(cure) and (not cure.is_for or cure.is_for(sent.uncured)):
                cured = cure.apply(sent.body)
                if cure.field and cured != sent.body:
                    self.changed += (cure.field,)
                sent.body = cured
        self._sent = sent
        self._tried_apis += (sent.dialect.name,)
        return sent.body

    def _new_cures(self, sent: _Sent, error: UpstreamError) -> tuple[tuple[str, Cure], ...]:
        api = sent.dialect.name
        applied = [cure.name for each, cure in self._cures if each == api]
        refusal = tuning.Refusal(error, api, sent.body, sent.uncured)
        named = [*refusal.cures(), *cures_for(error, sent.dialect.remedies), *refusal.guesses()]
        self._unproven += tuple(cure.name for cure in named if cure.name in applied)
        offered = {cure.name: cure for cure in named if cure.name not in applied}
        allowed = list(filter(sent.may_take, offered.values()))
        room = max(2 * _MOST_CURES - len(applied), 0)
        return tuple((api, cure) for cure in allowed[:room] if cure.apply(sent.body) != sent.body)

    def _move_to(self, api: str, prompt: Prompt) -> bool:
        """An operator who has listed the upstream's APIs has the last word."""
        listed = self._upstream.settings.apis
        if api in self._tried_apis or (listed and api not in listed):
            return False
        if api not in self._apis:
            self._guess = api
        self._apis = (api, *(each for each in self._apis if each != api))
        return self._can_carry(prompt, (api,))

    def _leave(self, api: str, prompt: Prompt, error: UpstreamError) -> bool:
        """Go on to the next API, if the provider lacks this one, or if it was only a guess that it has it."""
        others = tuple(each for each in self._apis_left if each != api)
        if not (api == self._guess or faults.lacks_api(error)) or not self._can_carry(prompt, others):
            return False
        self._passed_over += (api,)
        self._misses += 1
        if faults.lacks_api(error) or self._misses >= _MOST_MISSES:
            self._apis = tuple(each for each in self._apis if each != api)
            self._guess = None
            self._misses = 0
        self._cures += self._last_resorts
        self._last_resorts = ()
        return True
