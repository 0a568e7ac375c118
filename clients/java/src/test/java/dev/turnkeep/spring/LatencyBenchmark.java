package dev.turnkeep.spring;

import dev.turnkeep.spring.TurnkeepClient.NewTurn;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.util.Assert;
import tools.jackson.databind.json.JsonMapper;

/** Times the client beside a bare {@link HttpClient}, and prints the medians as JSON. See bench/sdks.py. */
final class LatencyBenchmark {

    private static final String URL = Objects.requireNonNull(System.getenv("TURNKEEP_URL"));
    private static final String API_KEY = Objects.requireNonNull(System.getenv("TURNKEEP_API_KEY"));
    private static final HttpClient HTTP_CLIENT =
            HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    private interface Call {
        void run() throws Exception;
    }

    private LatencyBenchmark() {}

    static void main(String[] arguments) throws Exception {
        int roundCount = Integer.parseInt(arguments[0]);
        var turn = new NewTurn(
                List.of(new UserMessage("What should I pack?"), new AssistantMessage("Light boots and a hat.")),
                null,
                null,
                null,
                false);
        var turnBody = Map.of("messages", MessageCodec.encode(turn.messages()));
        var readRef = new ConversationRef("java", "read");
        var options = new ContextOptions(null, false, null);
        var medians = new LinkedHashMap<String, double[]>();
        try (var client = new TurnkeepClient(URL, API_KEY, Duration.ofMinutes(1), 3)) {
            for (int index = 0; index < 10; index++) {
                client.addTurn(readRef, turn);
            }
            medians.put(
                    "append a turn",
                    measureMediansMs(
                            roundCount,
                            () -> client.addTurn(new ConversationRef("java", "write"), turn),
                            () -> postWithHttpClient("write/turns", turnBody)));
            medians.put(
                    "read a context of 20 messages",
                    measureMediansMs(
                            roundCount,
                            () -> client.getContext(readRef, "And for rain?", null, options),
                            () -> postWithHttpClient(
                                    "read/context", Map.of("input", "And for rain?", "recall", false))));
        }
        IO.println(JsonMapper.shared().writeValueAsString(medians));
    }

    private static void postWithHttpClient(String path, Object body) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(URL + "/v1/users/java/conversations/" + path))
                .header("Authorization", "Bearer " + API_KEY)
                .header("Content-Type", "application/json")
                .header("Idempotency-Key", UUID.randomUUID().toString())
                .POST(BodyPublishers.ofByteArray(JsonMapper.shared().writeValueAsBytes(body)))
                .build();
        var response = HTTP_CLIENT.send(request, BodyHandlers.ofByteArray());
        Assert.state(!JsonMapper.shared().readTree(response.body()).has("error"), "The request failed.");
    }

    /** The calls are interleaved, so that drift affects them equally. The first {@code roundCount} are a warm-up. */
    private static double[] measureMediansMs(int roundCount, Call... calls) throws Exception {
        long[][] durations = new long[calls.length][roundCount];
        for (int round = 0; round < 2 * roundCount; round++) {
            for (int index = 0; index < calls.length; index++) {
                long startTime = System.nanoTime();
                calls[index].run();
                durations[index][round % roundCount] = System.nanoTime() - startTime;
            }
        }
        return Arrays.stream(durations)
                .mapToDouble(samples -> Arrays.stream(samples).sorted().toArray()[roundCount / 2] / 1e6)
                .toArray();
    }
}
