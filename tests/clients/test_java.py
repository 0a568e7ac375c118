"""Runs the Spring Boot starter's own tests, and its README's examples in a project outside the checkout."""

import re
import shutil

import pytest

from tests.clients.toolchain import CLIENTS_DIRECTORY, list_code_blocks, run_program
from tests.support.api import build_path, get_contents
from tests.support.processes import run_psql
from tests.support.stack import find_free_port
from turnkeep_cli.embedded import Postgres

# The first build on a machine downloads several hundred artifacts.
pytestmark = pytest.mark.timeout(1800)

CLIENT_DIRECTORY = CLIENTS_DIRECTORY / "java"
EXAMPLES = list_code_blocks(CLIENT_DIRECTORY, "java")
PROPERTIES = list_code_blocks(CLIENT_DIRECTORY, "properties")
MAVEN_COMMAND = ["mvn", "--batch-mode", "--no-transfer-progress"]
JVM_OPTIONS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
MODEL_PROPERTIES = "spring.ai.openai.base-url=${OPENAI_BASE_URL}\nspring.ai.openai.api-key=${OPENAI_API_KEY}\n"


async def test_client_suite_passes(environment):
    output = await run_program(*MAVEN_COMMAND, "test", cwd=CLIENT_DIRECTORY, environment=environment)
    assert re.search(r"Tests run: [1-9]", output), output


@pytest.fixture(scope="module")
async def java_command(tmp_path_factory):
    """The command that runs a class of a project that has the installed starter and the README's examples."""
    await run_program(*MAVEN_COMMAND, "-DskipTests", "install", cwd=CLIENT_DIRECTORY)
    directory = shutil.copytree(CLIENT_DIRECTORY / "src/it/application", tmp_path_factory.mktemp("java") / "project")
    pom = directory / "pom.xml"
    dependency = list_code_blocks(CLIENT_DIRECTORY, "xml")["Installation"]
    pom.write_text(pom.read_text().replace("<!-- README dependency -->", dependency))
    for heading, code in EXAMPLES.items():
        package_directory = directory / "src/main/java" / heading.lower()
        package_directory.mkdir()
        (package_directory / "Chat.java").write_text(f"package {package_directory.name};\n{code}")
    goals = ["compile", "dependency:build-classpath", "-Dmdep.outputFile=classpath"]
    await run_program(*MAVEN_COMMAND, *goals, cwd=directory, environment={"MAVEN_OPTS": " ".join(JVM_OPTIONS)})
    return ["java", *JVM_OPTIONS, "-cp", f"{directory}/target/classes:{(directory / 'classpath').read_text()}"]


@pytest.mark.parametrize("heading", EXAMPLES)
async def test_example_runs(java_command, environment, api, tmp_path, heading):
    properties = PROPERTIES.get(heading)
    if properties is None:
        properties = PROPERTIES["Installation"].replace("http://127.0.0.1:8420", api.url).replace("YOUR_KEY", api.key)
        properties += MODEL_PROPERTIES
        environment = {name: value for name, value in environment.items() if not name.startswith("TURNKEEP_")}
    (tmp_path / "application.properties").write_text(properties)
    arguments = ["application.ExampleApplication", f"--spring.main.sources={heading.lower()}.Chat"]
    output = await run_program(*java_command, *arguments, cwd=tmp_path, environment=environment)

    question, reply = get_contents(await api.get_messages(build_path("ada", "first")))
    assert question == "Call me Ada."
    assert reply in output


async def test_table_of_the_jdbc_repository_is_imported(java_command, stack, api, tmp_path):
    texts = [
        "我姓陈，以后叫我老陈就行。",
        'Hello, "Chen".\nA second line.',
        "记住我住在杭州。",
        "好的。",
        "OK",
        "好的。",
    ]
    csv_path = tmp_path / "chat_memory.csv"
    with Postgres(tmp_path / "postgres", find_free_port()) as postgres:
        jdbc_url = f"jdbc:postgresql://127.0.0.1:{postgres.port}/postgres?user=postgres"
        arguments = ["-Duser.timezone=Asia/Shanghai", "application.JdbcHistoryWriter", jdbc_url, "chen:first", *texts]
        await run_program(*java_command, *arguments, cwd=tmp_path, environment={"LC_ALL": "C.UTF-8"})
        run_psql(postgres, rf"\copy spring_ai_chat_memory TO '{csv_path}' CSV HEADER")

    options = ["--id-format", "user:session", "--timezone", "Asia/Shanghai"]
    result = await stack.run_command("import", str(csv_path), *options, "--tenant", api.tenant.name)
    assert result.exit_code == 0, result.stderr
    assert get_contents(await api.get_messages(build_path("chen", "first"))) == texts
