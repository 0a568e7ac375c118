package dev.turnkeep.spring;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatExceptionOfType;

import com.sun.net.httpserver.HttpHandler;
import com.sun.net.httpserver.HttpServer;
import dev.turnkeep.spring.TurnkeepClient.NewTurn;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.springframework.ai.chat.messages.UserMessage;

class TurnkeepClientTest extends IntegrationTestBase {

    private static final NewTurn TURN = new NewTurn(List.of(new UserMessage("Hi")), null, null, null, false);

    private final HttpServer server =
            HttpServer.create(new InetSocketAddress(InetAddress.ofLiteral("127.0.0.1"), 0), 0);
    /** One entry for each request that {@code server} has received. */
    private final List<String> idempotencyKeys = new CopyOnWriteArrayList<>();

    TurnkeepClientTest() throws IOException {
        server.start();
    }

    @AfterEach
    void stopServer() {
        server.stop(0);
    }

    /** Returns a client that retries once, of a server that runs {@code handler}. */
    private TurnkeepClient connectClient(Duration timeout, HttpHandler handler) {
        server.createContext("/", exchange -> {
            idempotencyKeys.add(String.valueOf(exchange.getRequestHeaders().getFirst("Idempotency-Key")));
            handler.handle(exchange);
        });
        return new TurnkeepClient("http://127.0.0.1:" + server.getAddress().getPort() + "/v1/", "key", timeout, 1);
    }

    private TurnkeepClient connectClient(int status, String retryAfter) {
        return connectClient(Duration.ofMinutes(1), exchange -> {
            exchange.getRequestBody().readAllBytes();
            exchange.getResponseHeaders().set("Retry-After", retryAfter);
            exchange.sendResponseHeaders(status, -1);
            exchange.close();
        });
    }

    private static TurnkeepException catchFailure(Runnable call) {
        return assertThatExceptionOfType(TurnkeepException.class)
                .isThrownBy(call::run)
                .actual();
    }

    @ParameterizedTest
    @CsvSource({"302, 1, 1", "429, 2, 2", "500, 1, 1", "502, 2, 1", "503, 2, 1", "504, 2, 1"})
    void retriesOnlyWhatIsSafe(int status, int expectedReadCount, int expectedErasureCount) {
        try (var failingClient = connectClient(status, "0")) {
            assertThat(catchFailure(() -> failingClient.getMessages("ada", "chat", 1))
                            .getStatus())
                    .isEqualTo(status);
            assertThat(idempotencyKeys).hasSize(expectedReadCount);
            catchFailure(() -> failingClient.deleteUser("ada"));
            assertThat(idempotencyKeys).hasSize(expectedReadCount + expectedErasureCount);
        }
    }

    @Test
    void doesNotWaitForALongRetryAfter() {
        try (var failingClient = connectClient(429, "60")) {
            catchFailure(() -> failingClient.deleteUser("ada"));
            assertThat(idempotencyKeys).hasSize(1);
        }
    }

    @Test
    void resendsATurnWithTheSameKeyIfItsResponseIsLost() {
        try (var failingClient = connectClient(Duration.ofMinutes(1), exchange -> exchange.close())) {
            catchFailure(() -> failingClient.addTurn(new ConversationRef("ada", "chat"), TURN));
            assertThat(idempotencyKeys)
                    .hasSize(2)
                    .containsOnly(idempotencyKeys.getFirst())
                    .doesNotContain("null");
        }
    }

    @Test
    void doesNotResendAnErasureWhoseResponseIsLost() {
        try (var failingClient = connectClient(Duration.ofMinutes(1), exchange -> exchange.close())) {
            assertThat(catchFailure(() -> failingClient.deleteUser("ada")).getCode())
                    .isEqualTo(TurnkeepException.UNREACHABLE);
            assertThat(idempotencyKeys).hasSize(1);
        }
    }

    @Test
    void timesOutWhileABodyIsIncomplete() {
        try (var failingClient =
                connectClient(Duration.ofMillis(100), exchange -> exchange.sendResponseHeaders(200, 9))) {
            assertThat(catchFailure(() -> failingClient.deleteUser("ada"))).hasMessageContaining("timeout 100 ms");
        }
    }

    @Test
    void rejectsAResponseThatIsNotJson() {
        try (var failingClient = connectClient(200, "0")) {
            assertThat(catchFailure(() -> failingClient.deleteUser("ada")).getCode())
                    .isEqualTo("invalid_answer");
        }
    }

    @Test
    void encodesIdsWithReservedCharacters() {
        String conversation = "$1 {user}+?#%2F&😀";
        client.addTurn(new ConversationRef(user, conversation), TURN);

        var page = client.request("GET", "/v1/users/{user}/conversations?limit={limit}", null, user, 1);
        assertThat(page.at("/data/0/id").asString()).isEqualTo(conversation);
    }

    @Test
    void throwsTheServersError() {
        var error = catchFailure(() -> client.request("GET", "/v1/users/{user}/conversations/missing", null, user));

        assertThat(error.getStatus()).isEqualTo(404);
        assertThat(error.getCode()).isEqualTo("not_found");
        assertThat(error.getParam()).isEqualTo("conversation");
    }
}
