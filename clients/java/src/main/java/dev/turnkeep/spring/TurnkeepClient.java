package dev.turnkeep.spring;

import dev.turnkeep.spring.HttpTransport.Request;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.UUID;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.messages.Message;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.node.JsonNodeFactory;
import tools.jackson.databind.node.ObjectNode;

/**
 * A thread-safe, blocking client for one tenant. Its methods throw {@link TurnkeepException} if a request fails, and
 * {@link IllegalArgumentException} for an id that cannot be part of a URL.
 */
public final class TurnkeepClient implements AutoCloseable {

    private static final String USER_PATH = "/v1/users/{user}";
    private static final String CONVERSATION_PATH = USER_PATH + "/conversations/{conversation}";

    private final HttpTransport transport;

    /**
     * The memory for one prompt.
     *
     * @param memoryBlock the memories and the summary, for the system message. It may be empty
     * @param recalledText what recall found for the question. It may be empty
     */
    record Context(String memoryBlock, List<Message> window, String recalledText, String readToken) {}

    /**
     * A turn to store.
     *
     * @param readToken makes the write conditional on the context from which the reply was generated
     */
    record NewTurn(
            List<Message> messages,
            @Nullable String readToken,
            @Nullable String id,
            @Nullable String timezone,
            boolean isInterrupted) {}

    /** Creates a client whose {@code timeout} applies to each attempt of a request. */
    public TurnkeepClient(String url, String apiKey, Duration timeout, int maxRetries) {
        transport = new HttpTransport(url, apiKey, timeout, maxRetries);
    }

    /** Returns at most {@code maxMessages} of the newest messages, oldest first. */
    public List<Message> getMessages(String user, String conversation, int maxMessages) {
        JsonNode list =
                request("GET", CONVERSATION_PATH + "/messages?last={last}", null, user, conversation, maxMessages);
        return MessageCodec.decode(list.required("messages"));
    }

    /** Waits until the workers have finished all pending jobs for {@code user}. */
    public void flushUser(String user) {
        request("POST", USER_PATH + "/flush", null, user);
    }

    /** Erases the conversation's turns, keeps its settings, and returns the id of the receipt. */
    public String clearConversation(String user, String conversation) {
        return requestErasure(CONVERSATION_PATH + "/turns", user, conversation);
    }

    /** Erases the conversation and the memories that were extracted from it, and returns the id of the receipt. */
    public String deleteConversation(String user, String conversation) {
        return requestErasure(CONVERSATION_PATH, user, conversation);
    }

    /** Erases all of the user's data, and returns the id of the receipt. */
    public String deleteUser(String user) {
        return requestErasure(USER_PATH, user);
    }

    /**
     * Calls any JSON route. Only a GET is resent when its outcome is unknown.
     *
     * @param path a template, such as {@code /v1/users/{user}/memories?kind={kind}}
     * @param body an object to serialize as JSON, or null
     * @param values the unencoded values of the placeholders, in order
     */
    public JsonNode request(String method, String path, @Nullable Object body, Object... values) {
        return transport.send(
                new Request(method, PathTemplate.expand(path, values), body, Map.of(), method.equals("GET")));
    }

    /** Waits for the requests in progress, and closes the connections. */
    @Override
    public void close() {
        transport.close();
    }

    /** {@code question} is the query for recall. {@code turnId} names a turn to regenerate or edit. */
    Context getContext(ConversationRef ref, String question, @Nullable String turnId, ContextOptions options) {
        ObjectNode body = JsonNodeFactory.instance.objectNode();
        body.putArray("input").addObject().put("role", "user").put("content", question);
        body.put("agent", ref.agent())
                .put("turn_id", turnId)
                .put("max_tokens", options.maxTokens())
                .put("recall", options.recall())
                .put("reasoning", "none");
        if (options.scope() != null) {
            body.put("scope", options.scope().name().toLowerCase(Locale.ROOT));
        }
        JsonNode context = postIdempotent(ref, "/context", body, Map.of());

        var window = new ArrayList<>(context.required("messages").values());
        String extendedQuestion = window.removeLast().required("content").asString();
        boolean hasMemoryBlock = !window.isEmpty()
                && window.getFirst().required("role").asString().equals("system");
        String memoryBlock =
                hasMemoryBlock ? window.removeFirst().required("content").asString() : "";
        return new Context(
                memoryBlock,
                MessageCodec.decode(window),
                extendedQuestion.substring(0, extendedQuestion.length() - question.length()),
                context.required("read_token").asString());
    }

    void addTurn(ConversationRef ref, NewTurn turn) {
        ObjectNode body = JsonNodeFactory.instance.objectNode();
        body.set("messages", MessageCodec.encode(turn.messages()))
                .put("agent", ref.agent())
                .put("id", turn.id())
                .put("read_token", turn.readToken())
                .put("interrupted", turn.isInterrupted());
        var headers = new HashMap<String, String>();
        headers.put("Idempotency-Key", UUID.randomUUID().toString());
        if (turn.timezone() != null) {
            headers.put("X-Timezone", turn.timezone());
        }
        postIdempotent(ref, "/turns", body, headers);
    }

    private JsonNode postIdempotent(ConversationRef ref, String subpath, JsonNode body, Map<String, String> headers) {
        String target = PathTemplate.expand(CONVERSATION_PATH + subpath, ref.user(), ref.conversation());
        return transport.send(new Request("POST", target, body, headers, true));
    }

    private String requestErasure(String path, Object... values) {
        return request("DELETE", path, null, values).required("id").asString();
    }
}
