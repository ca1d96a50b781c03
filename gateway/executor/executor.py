"""A call's way: permission, before-hooks, validation, guards, permission again, cache, tool, after-hooks, format."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, TypeVar

from gateway.cache import ToolCallCache
from gateway.common.heavy import LIGHT, off_loop_if_heavy
from gateway.common.lazy import lazy
from gateway.common.redaction import Secrets
from gateway.common.tasks import Background, uninterrupted
from gateway.common.words import in_words
from gateway.config import ApprovalSettings, Limits
from gateway.core.calls import Call, mint_id
from gateway.errors import ForbiddenError, NotFoundError
from gateway.executor import pages, untrusted
from gateway.executor.additions import Additions
from gateway.executor.attachments import Attachments
from gateway.executor.caching import CachedCall, as_write, tags_ended_by
from gateway.executor.calls import CallReport, CallSite, DirectSite, ToolCall, trace_of
from gateway.executor.credentials import Credentials
from gateway.executor.guards import Guards
from gateway.executor.plugins import Plugins
from gateway.executor.registry import Listing, ToolRegistry, Tools
from gateway.executor.running import RunningCall
from gateway.executor.search import Find, ToolSearch
from gateway.executor.sign_ins import SignIns
from gateway.executor.waits import Waits
from gateway.formatters import FormattedResult, OutputFormat, ToolResultFormatter, plain
from gateway.formatters.values import MAX_LAZY_ITEMS
from gateway.identity import Policy
from gateway.jobs import Queue, Webhooks
from gateway.records import Recorder, ToolActivity
from gateway.session.records import Untrusted
from gateway.store import MemoryStore, Store
from gateway.tools.source import Viewer
from gateway.toolspec import Attachment, ToolContext, ToolError, ToolResult

T = TypeVar("T")

log = logging.getLogger("toolway")

_LIGHT_AS_HTML = LIGHT // 20  # its Markdown is parsed, which costs that much more than laying it out
_ITEMS_AT_A_TIME = 500
_LONGEST_TITLE = 100
_OUTCOME_UNKNOWN = (
    "The gateway stopped while this call was running, so its outcome is unknown: it may or may not have taken effect."
)


def _own_waits() -> Waits:
    store = MemoryStore()
    queue = Queue(store, Background())
    return Waits(store, ApprovalSettings(), Secrets(), Recorder(), queue, Webhooks([], queue))


@dataclass
class ToolExecutor:
    registry: ToolRegistry = field(default_factory=ToolRegistry)
    cache: ToolCallCache = field(default_factory=ToolCallCache)
    formatter: ToolResultFormatter = field(default_factory=ToolResultFormatter)
    _: KW_ONLY
    plugins: Plugins = field(default_factory=Plugins)
    waits: Waits = field(default_factory=_own_waits)
    store: Store = field(default_factory=MemoryStore)
    credentials: Credentials | None = None
    sign_ins: SignIns | None = None
    attachments: Attachments = field(default_factory=Attachments)
    limits: Limits = field(default_factory=Limits)
    secrets: Secrets = field(default_factory=Secrets)
    recorder: Recorder = field(default_factory=Recorder)
    on_result: Callable[[CallSite, Listing, CallReport], None] | None = None
    """Told of each call that ran or came from the cache."""

    @lazy
    def _search(self) -> ToolSearch:
        return ToolSearch()

    async def discover(self, policy: Policy) -> None:
        """Get this user's list from each source that has one for each. This comes before `tools_of`."""
        sources = [source for source in self.registry.remote_sources if source.is_personal]
        if sources:
            ctx = self.context(policy)
            await asyncio.gather(*(source.discover(ctx) for source in sources))

    def context(self, policy: Policy) -> ToolContext:
        """For asking a source something as this caller, outside any call."""
        return self._running(self._direct_site(policy), mint_id()).ctx

    def viewer(self, policy: Policy) -> Viewer:
        return Viewer(policy.principal.key.name, policy.user, policy.workspace)

    def tools_of(self, policy: Policy) -> Tools:
        """Those that its principal sees, permitted or not."""
        if self.registry.remote_sources and self.registry.is_personal:
            return self.registry.seen_by(self.viewer(policy))
        return self.registry

    def title_of(self, policy: Policy, name: str) -> str:
        """One short line, also for a tool that is gone or that the model made up."""
        found = self.tools_of(policy).get(name)
        title = (found and found.title) or in_words(name.rpartition("__")[2] or name)
        return " ".join(title.split())[:_LONGEST_TITLE]

    def listing(self, policy: Policy, name: str, *, with_apps: bool = False) -> Listing | None:
        """What a call of this name reaches. Where its source wants a sign-in first, that says so."""
        found = self.tools_of(policy).get(name)
        if found is None and self.registry.is_personal:
            return self.registry.stand_in(self.viewer(policy), name)
        if found and found.tool.is_for_apps and not with_apps:
            return None
        return found

    def permitted(self, policy: Policy) -> list[Listing]:
        listings = self.tools_of(policy).by_name()
        return [listings[name] for name in policy.allowed(list(listings))]

    def search(self, policy: Policy) -> Find:
        return lambda query, is_permitted: self._search.find(query, self.tools_of(policy), is_permitted)

    async def call(
        self,
        policy: Policy,
        name: str,
        arguments: dict[str, Any],
        output_format: str | None = None,
        *,
        before_side_effect: Callable[[str], Awaitable[None]] | None = None,
        is_confirmed: bool = False,
        site: DirectSite | None = None,
    ) -> FormattedResult:
        """Run a tool outside any turn. One that is unknown or not permitted raises; one that fails does not.

        A tool with side effects runs only once `before_side_effect` has returned. `is_confirmed` says that the user has
        confirmed this very call. `site` is for a caller that follows the call as it runs.
        """
        await self.discover(policy)
        site = site or self._direct_site(policy, output_format)
        if self.listing(policy, name, with_apps=site.shows_apps) is None:
            problem = f"There is no tool named {name[:100]!r}. {self.registry.how_to_enable(name) or ''}"
            raise NotFoundError(problem.strip(), param="name", code="tool_not_found")
        if not policy.allows(name):
            raise ForbiddenError(f"The tool {name!r} is not permitted.", param="name")
        site.guard = before_side_effect
        site.is_confirmed = is_confirmed
        return (await self.execute(site, Call(mint_id(), name, "", arguments))).formatted_result()

    def instructions(self, policy: Policy) -> list[str]:
        """What the plugins, and the tools that are permitted, add to the system prompt."""
        texts = [each.tool.instructions for each in self.permitted(policy) if each.tool.instructions]
        return [*self.plugins.prompts, *dict.fromkeys(texts)]

    async def execute(self, site: CallSite, asked: Call) -> CallReport:
        """Whatever is wrong with the call or the tool becomes an error result. Only a failing store raises."""
        report = await self.attempt(site, asked)
        assert report, "only a background run's own calls are put down"
        return report

    async def attempt(self, site: CallSite, asked: Call) -> CallReport | None:
        """`execute`, at a site whose calls can be made again later. None: this one waits for a person."""
        listing = self._listing_at(site, asked.name)
        activity = self._activity(site, asked, listing)
        try:
            with activity:
                return await self._execute(site, asked, listing, activity)
        finally:
            if activity.has_started_effect and self.recorder.ledger:
                await uninterrupted(self.recorder.ledger.keep_call(activity))

    def _listing_at(self, site: CallSite, name: str) -> Listing | None:
        return site.own_tool(name) or self.listing(site.policy, name, with_apps=site.shows_apps)

    def _activity(self, site: CallSite, asked: Call, listing: Listing | None) -> ToolActivity:
        policy = site.policy
        resumable = site.resumable(asked.id)
        return ToolActivity(
            self.recorder,
            key=policy.principal.key.name,
            user=policy.user,
            session_id=policy.session.session_id if policy.session else None,
            tool=asked.name if listing else None,
            asked_for=asked.name,
            call_id=asked.id,
            is_prefetch=site.is_ahead,
            arguments=asked.text if asked.arguments is None else asked.arguments,
            event_id=resumable.approval_id.replace("apr_", "evt_") if resumable else None,
        )

    async def _execute(
        self, site: CallSite, asked: Call, listing: Listing | None, activity: ToolActivity
    ) -> CallReport | None:
        running = self._running(site, asked.id)
        try:
            with untrusted.admitting(site, asked.id, listing) as earlier:
                admitted = await self._admit(running, asked, listing, earlier, activity)
        except ToolError as error:
            return await self._turn_away(running, asked, str(error), activity)
        if admitted is None:
            return None
        listing, call, additions = admitted
        activity.admitted = True
        running.untrusted = site.untrusted.get(asked.id)

        async def finish() -> CallReport:
            result = await self._result(running, listing, call, activity)
            if result.error and additions:
                masked = await off_loop_if_heavy(call.arguments, lambda: additions.mask(str(result.error)))
                if masked != result.error:
                    result.mcp_content = None
                result.error = masked
            return await self._report(running, asked, result, activity, listing)

        return await (finish() if listing.cancellable else uninterrupted(finish()))

    async def refuse(self, site: CallSite, asked: Call, reason: str) -> CallReport:
        running = self._running(site, asked.id)
        with self._activity(site, asked, self.tools_of(site.policy).get(asked.name)) as activity:
            return await self._turn_away(running, asked, reason, activity)

    async def _turn_away(self, running: RunningCall, asked: Call, reason: str, activity: ToolActivity) -> CallReport:
        """The call does not run now. In a background run, an earlier try may have got further."""
        await self.waits.withdraw_all(running.site, asked.id)
        if running.site.was_cut_short(asked.id):
            activity.was_cut_short = True
            reason = f"{_OUTCOME_UNKNOWN} It was not run again. {reason}"
        return await self._report(running, asked, ToolResult(error=reason), activity)

    def _running(self, site: CallSite, call_id: str) -> RunningCall:
        return RunningCall(
            site, call_id, self.secrets, self.credentials, self.execute, self.waits, self.cache, self.sign_ins
        )

    def _direct_site(self, policy: Policy, output_format: str | None = None) -> DirectSite:
        return DirectSite(policy, OutputFormat(output_format or "json"), pages.PageSize(self.limits.result_chars))

    async def _admit(
        self,
        running: RunningCall,
        asked: Call,
        listing: Listing | None,
        earlier: Untrusted | None,
        activity: ToolActivity,
    ) -> tuple[Listing, ToolCall, Additions | None] | None:
        """None where the call is to be made again, once a person has answered."""
        site = running.site
        if listing is None:
            problem = f"Unknown tool {asked.name[:100]!r}. Use one of the tools that you were given."
            raise ToolError(f"{problem} {self.registry.how_to_enable(asked.name) or ''}".strip())
        await self._check_permission(site, listing)
        if self.registry.idle_guards.patterns:
            self.registry.idle_guards.check_call(listing.name, listing.source)
        if asked.arguments is None:
            raise ToolError(f"The arguments are not valid JSON, or not an object, so nothing ran: {asked.text[:500]}")
        if listing.source.has_sign_in and self.sign_ins:  # before anybody is asked to approve what cannot run
            unchecked = ToolCall(listing.name, asked.arguments, running.ctx)
            if not await self.sign_ins.let_through(site, listing.source, unchecked):
                activity.is_parked = True
                return None
        cause = await untrusted.check(site, listing, earlier, self.tools_of(site.policy), self.store)
        given = listing.with_real_names(asked.arguments)
        call = ToolCall(listing.name, given, running.ctx)
        additions = None
        if self.plugins:
            call = await self.plugins.before_call(call)
            additions = Additions(given, call.arguments)
        private = additions.names if additions else []
        quick = listing.schema.is_quick(call.arguments)
        if quick:
            call.arguments = listing.schema.check(call.arguments, private)
        else:
            check = partial(listing.schema.check_apart, call.arguments, private)
            call.arguments = await self._within_limit(running, listing, check)
        if listing.is_guarded or cause or site.has_questions(asked):
            look_up = partial(self._listing_at, site, asked.name)
            guards = Guards(self.waits, running, listing, look_up, asked, call, activity)
            if not await guards.let_through(cause, given if self.plugins else None):
                return None
            if guards.listing is not listing:  # the tools were reloaded while it waited
                listing = guards.listing
                cause = await untrusted.check(site, listing, earlier, self.tools_of(site.policy), self.store)
                guards.check_all_were_asked(cause)
            additions = additions and Additions(given, call.arguments)
            quick = quick and not guards.has_asked
            site.cleared(asked.id)
        if self.plugins or not quick:  # time has passed
            await self._check_permission(site, listing)
        return listing, call, additions

    async def _check_permission(self, site: CallSite, listing: Listing) -> None:
        await site.policy.refresh()
        if not (site.policy.allows(listing.name) or site.own_tool(listing.name)):
            raise ToolError(f"The tool {listing.name!r} is not permitted.")

    async def _result(
        self, running: RunningCall, listing: Listing, call: ToolCall, activity: ToolActivity
    ) -> ToolResult:
        async def run() -> ToolResult:
            arguments = await off_loop_if_heavy(call.arguments, lambda: plain(call.arguments))  # a copy to change
            if listing.side_effects:
                await running.site.starting(call.ctx.call_id, is_repeatable=listing.idempotent)
                if self.recorder.ledger:  # so that even a crash leaves a trace of it
                    await self.recorder.ledger.keep_call(activity)
                await running.site.before_side_effect(listing.name)
            try:
                work = partial(_run_to_the_end, listing, arguments, call.ctx)
                tags = tags_ended_by(listing, call.arguments)
                if tags:
                    within_limit = partial(self._within_limit, running, listing)
                    result = await as_write(self.cache, tags, running, within_limit, work)
                else:
                    result = await self._within_limit(running, listing, work)
                return await _contained(listing.name, lambda: self._without_secrets(running, result))
            except ToolError as error:
                return await self._without_secrets(running, ToolResult(error=str(error)))

        try:
            if listing.cache or listing.might_be_cached or listing.obeys_replies(call.arguments):
                version: str | None = ""
                if listing.cache and listing.versioned:
                    version = await self._within_limit(
                        running, listing, lambda: listing.tool.cache_version(call.arguments, call.ctx)
                    )
                cached_call = CachedCall(self.cache, running, listing, call, run)
                answer = await cached_call.answer(version, activity.arguments)
                result = answer.result
                activity.cached = answer.cached
                running.was_prefetched = answer.prefetched
                running.age = answer.age
            else:
                result = await run()
            return await self._after_hooks(running, call, result) if self.plugins else result
        except ToolError as error:
            return ToolResult(error=str(error))

    async def _after_hooks(self, running: RunningCall, call: ToolCall, result: ToolResult) -> ToolResult:
        """A server's own blocks are dropped if a hook changes the result, since they hold what it took out."""
        before = result.mcp_content and (plain(result.data), result.error, list(result.attachments))
        result = await self.plugins.after_call(call, result)
        if result.mcp_content and before != (result.data, result.error, result.attachments):
            result.mcp_content = None
        return await self._without_secrets(running, result)

    async def _within_limit(self, running: RunningCall, listing: Listing, work: Callable[[], Awaitable[T]]) -> T:
        """Run a tool's code in a task of its own, so that not even ignoring its cancellation holds up the turn."""
        timeout = listing.timeout or self.limits.tool_seconds
        task = asyncio.create_task(_contained(listing.name, work))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            done = await running.clock.wait(task, timeout)
        finally:
            task.cancel()
        if running.failure:
            raise running.failure
        if not done:
            problem = f"The tool {listing.name!r} timed out after {timeout:g} s (its timeout, limits.tool_seconds)."
            raise ToolError(f"{problem}\n{running.printed()}".strip())
        if task.cancelled():
            raise ToolError(f"The tool {listing.name!r} cancelled itself.")
        return task.result()

    async def _without_secrets(self, running: RunningCall, result: ToolResult) -> ToolResult:
        secrets = running.secrets
        contents = [each.data for each in result.attachments if isinstance(each, Attachment)]
        return await off_loop_if_heavy([result.data, result.mcp_content, contents], lambda: _redacted(result, secrets))

    async def _report(
        self,
        running: RunningCall,
        asked: Call,
        result: ToolResult,
        activity: ToolActivity,
        listing: Listing | None = None,
    ) -> CallReport:
        """`listing` is that of a call that was admitted."""
        site = running.site
        if site.is_ahead:  # nobody reads it, and its files must not appear in the workspace
            result = ToolResult(result.success, error=result.error)
        if result.error:
            result.error = running.secrets.redact(result.error)
        saved = await self.attachments.save(site.policy, asked.name, result) if result.attachments else None
        elapsed_ms = (monotonic() - activity.started) * 1000
        shown = saved.for_model if saved else result

        def format_for_model() -> FormattedResult:
            read = shown
            if listing and shown.success:
                read = ToolResult(data=listing.for_model(shown.data), attachments=shown.attachments)
                if result.headers:
                    read.data = result.headers | {"body": read.data}
            formatted = self.formatter.format_result(
                read, site.format, tool_name=asked.name, cached=activity.cached, elapsed_ms=elapsed_ms
            )
            is_rewritten = read.data is not shown.data
            if is_rewritten or shown.error or isinstance(shown.data, str):  # an escape in JSON text may hide a secret
                formatted.formatted = running.secrets.redact(formatted.formatted)
            formatted.result.mcp_content = shown.mcp_content
            if is_rewritten:
                formatted.result.data = shown.data
            return formatted

        light = _LIGHT_AS_HTML if site.format is OutputFormat.HTML else LIGHT
        formatted = await off_loop_if_heavy([shown.data, shown.error], format_for_model, light)
        text = result.data if isinstance(result.data, str) and site.own_tool(asked.name) else formatted.formatted
        if not pages.fits(text, site.page_size):
            text = pages.page(text, 0, await site.keep_whole(text), site.page_size)
        assert formatted.metadata
        formatted.metadata.prefetched = running.was_prefetched
        formatted.metadata.age_seconds = round(running.age, 3)
        report = CallReport(
            asked.id, activity.arguments, formatted.result, text, formatted.metadata, untrusted=running.untrusted
        )
        report.sign_in = running.sign_in
        if saved:
            report.result.data = result.data
            report.files = saved.files
        activity.success = result.success
        activity.message = result.error
        await site.finished(report)
        if listing and self.on_result:
            self.on_result(site, listing, report)
        return report


def _redacted(result: ToolResult, secrets: Secrets) -> ToolResult:
    """A copy whose data is plain. Bytes that are the whole of the data become an attachment too."""
    data = result.data
    attachments = list(result.attachments)
    if not all(isinstance(each, Attachment) for each in attachments):
        raise ToolError("Each of a result's attachments must be an Attachment.")
    if isinstance(data, bytes | bytearray | memoryview) and data:
        data = secrets.redact_bytes(bytes(data))
        attachments.insert(0, Attachment(data))
    masked = [_redacted_attachment(each, secrets) for each in attachments]
    return ToolResult(
        result.success,
        secrets.redact_data(plain(data)),
        None if result.error is None else secrets.redact(str(result.error)),
        attachments=masked,
        mcp_content=secrets.redact_data(result.mcp_content) if result.mcp_content and masked == attachments else None,
        headers=result.headers and secrets.redact_data(result.headers),
    )


def _redacted_attachment(attachment: Attachment, secrets: Secrets) -> Attachment:
    if attachment.data is None:
        return attachment
    name = attachment.name and secrets.redact(attachment.name)
    return replace(attachment, data=secrets.redact_bytes(attachment.data), name=name)


async def _run_to_the_end(listing: Listing, arguments: dict[str, Any], ctx: ToolContext) -> ToolResult:
    """A generator is read here, a little at a time, and not in a thread: it may use what belongs to this one."""
    result = await listing.tool.run(arguments, ctx)
    if not isinstance(result.data, Iterator):
        return result
    items: list[Any] = []
    while more := list(islice(result.data, _ITEMS_AT_A_TIME)):
        items += more
        if len(items) > MAX_LAZY_ITEMS:
            raise ToolError(f"The result yields more than {MAX_LAZY_ITEMS:,} items.")
        await asyncio.sleep(0)
    return ToolResult(result.success, items, result.error, attachments=result.attachments)


async def _contained(tool_name: str, work: Callable[[], Awaitable[T]]) -> T:
    """Turn any way in which a tool's code can fail into a `ToolError`."""
    try:
        return await work()
    except ToolError:
        raise
    except (Exception, SystemExit) as error:
        log.warning("The tool %s raised %s", tool_name, trace_of(error))
        raise ToolError(f"{type(error).__name__}: {error}") from None
