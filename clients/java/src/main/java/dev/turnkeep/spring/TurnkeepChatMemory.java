package dev.turnkeep.spring;

import dev.turnkeep.spring.PendingReads.Match;
import dev.turnkeep.spring.TurnkeepClient.NewTurn;
import java.time.Duration;
import java.time.Instant;
import java.time.InstantSource;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.function.Function;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.memory.ChatMemory;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.messages.ToolResponseMessage;
import org.springframework.ai.chat.messages.UserMessage;

/**
 * A replacement for {@code MessageWindowChatMemory}. It keeps every message, and returns the newest ones. Memories and
 * summaries reach a prompt only through {@link TurnkeepAdvisor}.
 */
public final class TurnkeepChatMemory implements ChatMemory {

    private static final int DEFAULT_MAX_MESSAGES = 20;
    private static final int MAX_MESSAGES_AFTER_TOOL_CALL = 200;
    private static final long MAX_PENDING_BYTES = 64 * 1024 * 1024;
    private static final Duration MAX_CLOCK_SKEW = Duration.ofMinutes(1); // between this process and the database
    private static final ContextOptions READ_OPTIONS =
            new ContextOptions(null, false, ContextOptions.Scope.CONVERSATION);

    private final TurnkeepClient client;
    private final int maxMessages;
    private final Function<String, ConversationRef> idParser;
    private final PendingReads pendingReads;

    /** Creates a memory that returns 20 messages, and whose ids have the form {@code user:conversation}. */
    public TurnkeepChatMemory(TurnkeepClient client) {
        this(client, DEFAULT_MAX_MESSAGES, ConversationRef::parse);
    }

    /** Creates a memory in which {@code idParser} maps each {@code conversationId} to a user and a conversation. */
    public TurnkeepChatMemory(TurnkeepClient client, int maxMessages, Function<String, ConversationRef> idParser) {
        this(client, maxMessages, idParser, new PendingReads(MAX_PENDING_BYTES, InstantSource.system()));
    }

    TurnkeepChatMemory(
            TurnkeepClient client,
            int maxMessages,
            Function<String, ConversationRef> idParser,
            PendingReads pendingReads) {
        this.client = client;
        this.maxMessages = maxMessages;
        this.idParser = idParser;
        this.pendingReads = pendingReads;
    }

    @Override
    public List<Message> get(String conversationId) {
        ConversationRef ref = idParser.apply(conversationId);
        // The token is read first, so that it covers every later erasure of these messages.
        pendingReads.recordRead(ref, fetchReadToken(ref));
        return client.getMessages(ref.user(), ref.conversation(), maxMessages);
    }

    /**
     * Stores {@code messages} as one turn.
     *
     * @throws TurnkeepException with {@link TurnkeepException#ERASED_SINCE_READ}, if they include a reply, and a
     *     message of the preceding {@link #get} has been erased, or if they are the results of an erased tool call
     */
    @Override
    public void add(String conversationId, List<Message> messages) {
        ConversationRef ref = idParser.apply(conversationId);
        if (messages.stream().anyMatch(AssistantMessage.class::isInstance)) {
            addReply(ref, messages);
        } else if (!messages.isEmpty()) {
            addTurn(
                    ref,
                    messages,
                    messages.getFirst() instanceof ToolResponseMessage results ? checkToolCall(ref, results) : null);
            pendingReads.recordQuestion(ref, messages.getLast());
        }
    }

    @Override
    public void clear(String conversationId) {
        ConversationRef ref = idParser.apply(conversationId);
        client.clearConversation(ref.user(), ref.conversation());
        pendingReads.discardOwnRead(ref);
    }

    private void addReply(ConversationRef ref, List<Message> messages) {
        Optional<Object> linkedToken = messages.stream()
                .map(message -> message.getMetadata().get(ReadTokenAdvisor.READ_TOKEN_KEY))
                .filter(Objects::nonNull)
                .findFirst();
        if (linkedToken.isEmpty()) {
            addUnlinkedReply(ref, messages);
            return;
        }
        addTurn(ref, messages, linkedToken.get().toString());
        // The caller receives these messages, and may add them again, for example to another conversation.
        messages.forEach(message -> message.getMetadata().remove(ReadTokenAdvisor.READ_TOKEN_KEY));
    }

    private void addUnlinkedReply(ConversationRef ref, List<Message> messages) {
        Match match = pendingReads.findReads(ref, messages.getFirst() instanceof UserMessage);
        String token = match.reads().isEmpty() ? null : match.reads().getFirst().token;
        try {
            Instant readAt = match.uncertainSince();
            if (readAt != null) {
                token = token == null ? fetchReadToken(ref) : token;
                checkNoErasureSince(ref, readAt);
            }
            addTurn(ref, messages, token);
        } catch (TurnkeepException error) {
            // After any other failure the read stays pending, because the caller may retry.
            if (error.isConflict()) {
                pendingReads.recordRejection(match);
            }
            throw error;
        }
        if (!(messages.getLast() instanceof AssistantMessage reply && reply.hasToolCalls())) {
            pendingReads.recordReply(match);
        }
    }

    private void checkNoErasureSince(ConversationRef ref, Instant readAt) {
        boolean hasErasure = client.request("GET", "/v1/erasures?user={user}&limit=1", null, ref.user())
                .required("data")
                .valueStream()
                .map(receipt -> Instant.parse(receipt.required("requested_at").asString()))
                .anyMatch(readAt.minus(MAX_CLOCK_SKEW)::isBefore);
        if (hasErasure) {
            throw TurnkeepException.createErasedSinceRead(
                    "The reply was not stored, because its ChatMemory.get is unknown, and data of this user has been"
                            + " erased since it may have been read. Call get and add on the same thread.");
        }
    }

    /** Returns a read token that covers the call of {@code results}, which the caller may have read before an erasure. */
    private String checkToolCall(ConversationRef ref, ToolResponseMessage results) {
        String token = fetchReadToken(ref);
        List<String> callIds = client.getMessages(ref.user(), ref.conversation(), MAX_MESSAGES_AFTER_TOOL_CALL).stream()
                .filter(AssistantMessage.class::isInstance)
                .flatMap(message -> ((AssistantMessage) message).getToolCalls().stream())
                .map(AssistantMessage.ToolCall::id)
                .toList();
        if (!results.getResponses().stream().allMatch(result -> callIds.contains(result.id()))) {
            throw TurnkeepException.createErasedSinceRead(
                    "The tool results were not stored, because their call is not among the conversation's last "
                            + MAX_MESSAGES_AFTER_TOOL_CALL + " messages. It was erased, or never added.");
        }
        return token;
    }

    /** Only a context has a read token. */
    private String fetchReadToken(ConversationRef ref) {
        return client.getContext(ref, "", null, READ_OPTIONS).readToken();
    }

    private void addTurn(ConversationRef ref, List<Message> messages, @Nullable String readToken) {
        client.addTurn(ref, new NewTurn(messages, readToken, null, null, false));
    }
}
