"""An estimate of a request's tokens, for a client that wants to know before it asks."""

from gateway.core.messages import one_system_message
from gateway.core.tokens import estimate_message
from gateway.core.transcript import split_instructions
from gateway.runs.engine import Engine
from gateway.runs.history import place_of
from gateway.turn import Turn
from gateway.turn.toolset import Catalogue


async def count_tokens(engine: Engine, turn: Turn) -> int:
    """With the history, the agent's prompt and the gateway's tools, and before any trimming."""
    opening, messages = split_instructions(turn.ask.messages())
    tokens = 0
    if turn.session:
        tape = await turn.session.tape()
        parent, messages = place_of(tape, messages, turn)
        tokens += sum(entry.tokens for entry in tape.path_to(parent))
        if tape.system and not opening:
            opening = tape.system.message
    if system := one_system_message([*turn.instructions, opening]):
        messages = [system, *messages]
    catalogue = Catalogue(turn, engine.executor)
    ours = catalogue.permitted() if turn.mode == "auto" or turn.ask.options.tools else []
    tokens += sum(each.tokens for each in ours[: engine.config.limits.tools_shown]) + catalogue.their_tokens
    tokens += sum(map(estimate_message, messages))
    return round(tokens * engine.upstreams.serving(turn.model).token_scale(turn.model))
