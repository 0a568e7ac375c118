package dev.turnkeep.spring;

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/** Controls the model that {@code make test-clients} starts. See tests/clients/control_server.py. */
final class ScriptedModel {

    static final Map<String, Object> WEATHER_CALL = Map.of("tool", "getWeather", "arguments", Map.of("city", "Lisbon"));
    static final Map<String, Object> PAUSED_REPLY = Map.of("content", List.of("Once", " upon"), "pause_after", 1);

    private static final HttpClient HTTP_CLIENT =
            HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    private ScriptedModel() {}

    static void scriptReplies(Object... replies) {
        sendRequest("POST", "/script", JsonMapper.shared().writeValueAsString(replies));
    }

    static void releaseReplies() {
        sendRequest("POST", "/release", "");
    }

    /** Returns the contents of the messages of the last call. A list of parts is returned as JSON. */
    static List<String> getLastPrompt() {
        JsonNode prompts = sendRequest("GET", "/prompts", "");
        return prompts.path(prompts.size() - 1)
                .valueStream()
                .map(message -> message.path("content"))
                .map(content -> content.isArray()
                        ? content.toString()
                        : content.stringValueOpt().orElse(""))
                .toList();
    }

    private static JsonNode sendRequest(String method, String path, String body) {
        String url = Objects.requireNonNull(System.getenv("MODEL_CONTROL_URL"), "Run `make test-clients`.");
        var request = HttpRequest.newBuilder(URI.create(url + path))
                .method(method, BodyPublishers.ofString(body))
                .build();
        try {
            return JsonMapper.shared()
                    .readTree(HTTP_CLIENT.send(request, BodyHandlers.ofString()).body());
        } catch (IOException | InterruptedException cause) {
            throw new IllegalStateException(cause);
        }
    }
}
