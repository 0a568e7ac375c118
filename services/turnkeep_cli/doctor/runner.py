"""Selects the checks of `turnkeep doctor` and runs them in order.

With a database URL, the checks query PostgreSQL and need no gateway. With only a gateway URL, they are limited to the
routes that the API key may call.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from turnkeep.errors import Forbidden, Misconfigured, Unavailable
from turnkeep.models import Finding
from turnkeep_cli.doctor import cluster, databases, embeddings, gateway, models
from turnkeep_cli.tenant_selection import select_tenant, select_tenant_filter
from turnkeep_core.application.diagnosis import diagnose_user
from turnkeep_core.application.diagnosis.backlog import check_backlog
from turnkeep_core.application.diagnosis.extraction import check_dropped_proposals
from turnkeep_core.application.diagnosis.identifiers import check_tenant_ids
from turnkeep_core.application.diagnosis.prompt import check_plain_text_retries
from turnkeep_core.application.memory_reader import MemoryReader
from turnkeep_core.common.formatting import format_count
from turnkeep_core.domain.identifiers import UserRef
from turnkeep_core.postgres.database import Database, open_database
from turnkeep_core.redis.cache import open_cache
from turnkeep_core.repositories import jobs
from turnkeep_core.repositories.jobs import Backlog
from turnkeep_core.repositories.tenants import list_tenants
from turnkeep_core.settings import Settings

_MAX_CHECKED_TENANTS = 200


@dataclass(kw_only=True)
class DoctorRun:
    settings: Settings
    tenant_name: str | None
    user_external_id: str | None
    conversation_external_id: str | None
    should_score_model: bool
    setup_findings: list[Finding] = field(default_factory=list)
    user_findings: list[Finding] = field(default_factory=list)
    _worker_models: list[str] = field(default_factory=list)

    async def run_checks(self) -> None:
        await self._collect_findings(gateway.check_gateway(self.settings))
        if self.settings.database_url:
            await self._check_database()
        elif not self.has_failure:
            await self._check_through_gateway()
        await self._collect_findings(databases.check_redis(self.settings))
        await self._collect_findings(models.check_models(self.settings, self._worker_models))
        await self._collect_findings(embeddings.check_embeddings(self.settings))
        if self.should_score_model:
            await self._collect_findings(models.score_memory_model(self.settings, self._worker_models))

    @property
    def has_failure(self) -> bool:
        return any(finding.level == "failure" for finding in self.setup_findings + self.user_findings)

    async def _check_database(self) -> None:
        try:
            async with open_database(self.settings) as database:
                await self._collect_findings(databases.check_postgres(database, self.settings))
                self.setup_findings.append(schema_finding := await databases.check_schema(database))
                self.setup_findings += (cluster_findings := await cluster.check_cluster(database))
                is_node_down = any(finding.code == cluster.NODE_DOWN_CODE for finding in cluster_findings)
                if schema_finding.level == "ok" and not is_node_down:
                    await self._check_stored_data(database)
        except (Misconfigured, Unavailable) as error:
            fix = "Start PostgreSQL, or correct TURNKEEP_DATABASE_URL."
            self.setup_findings.append(Finding("failure", "postgres_down", error.message, fix))

    async def _check_stored_data(self, database: Database) -> None:
        self._worker_models = await jobs.list_worker_models(database)
        self._add_backlog_findings(await jobs.measure_backlog(database, None))
        async with open_cache(self.settings.model_copy(update={"cache_url": "off"})) as disabled_cache:
            memory = MemoryReader(database, disabled_cache)
            if self.user_external_id is None:
                await self._check_tenants(database, memory)
            else:
                self.user_findings = await self._diagnose_user(database, memory, self.user_external_id)

    async def _check_tenants(self, database: Database, memory: MemoryReader) -> None:
        if selected_tenant := await select_tenant_filter(database, self.settings, self.tenant_name):
            tenants = [selected_tenant]
        else:
            tenants = await list_tenants(database, self.settings, _MAX_CHECKED_TENANTS)
        for tenant in tenants:
            self.setup_findings += await check_tenant_ids(database, memory, tenant)
            self.setup_findings += await check_plain_text_retries(database, tenant)
            self.setup_findings += await check_dropped_proposals(database, tenant)

    async def _diagnose_user(self, database: Database, memory: MemoryReader, external_id: str) -> list[Finding]:
        try:
            tenant = await select_tenant(database, self.settings, self.tenant_name)
        except Misconfigured:
            text = "TURNKEEP_API_KEY is not a valid key in this database, so the user's tenant is unknown."
            fix = "Pass --tenant, and check that TURNKEEP_DATABASE_URL refers to the gateway's database."
            return [Finding("failure", "key_unknown", text, fix)]
        user = UserRef.from_external_id(tenant, external_id, "--user")
        return await diagnose_user(database, memory, user, self.conversation_external_id)

    async def _check_through_gateway(self) -> None:
        if self.tenant_name:
            raise Misconfigured("--tenant requires TURNKEEP_DATABASE_URL. A gateway selects the tenant by API key.")
        if not self.settings.api_key:
            raise Misconfigured("Only TURNKEEP_URL is set. Also set TURNKEEP_API_KEY or TURNKEEP_DATABASE_URL.")
        text = "The PostgreSQL settings and other tenants were not checked."
        fix = "Set TURNKEEP_DATABASE_URL for this command."
        self.setup_findings.append(Finding("note", "postgres_unchecked", text, fix))
        async with gateway.create_client(self.settings) as client:
            try:
                self._add_backlog_findings(await gateway.fetch_backlog(client))
            except Forbidden:
                text = "The workers and the backlog were not checked, because TURNKEEP_API_KEY is an app key."
                fix = "Set TURNKEEP_API_KEY to an admin key."
                self.setup_findings.append(Finding("note", "backlog_unchecked", text, fix))
            if self.user_external_id is not None:
                self.user_findings = await gateway.fetch_user_findings(
                    client, self.user_external_id, self.conversation_external_id
                )

    def _add_backlog_findings(self, backlog: Backlog) -> None:
        if backlog.workers:
            text = f"{format_count(backlog.workers, 'worker')} {'is' if backlog.workers == 1 else 'are'} running."
            self.setup_findings.append(Finding("ok", "workers", text))
        text = f"The backlog is {format_count(backlog.due, 'conversation')}, with no dead letters."
        self.setup_findings += check_backlog(backlog) or [Finding("ok", "backlog", text)]

    async def _collect_findings(self, findings: AsyncIterator[Finding]) -> None:
        self.setup_findings += [finding async for finding in findings]
