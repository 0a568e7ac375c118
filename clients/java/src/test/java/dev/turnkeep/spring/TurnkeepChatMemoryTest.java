package dev.turnkeep.spring;

import static dev.turnkeep.spring.ScriptedModel.getLastPrompt;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.time.Duration;
import java.time.Instant;
import java.time.InstantSource;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;
import org.springframework.ai.chat.client.ChatClient;
import org.springframework.ai.chat.client.ChatClient.ChatClientRequestSpec;
import org.springframework.ai.chat.client.advisor.MessageChatMemoryAdvisor;
import org.springframework.ai.chat.memory.ChatMemory;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.AssistantMessage.ToolCall;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.messages.ToolResponseMessage;
import org.springframework.ai.chat.messages.ToolResponseMessage.ToolResponse;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.ai.chat.model.ChatModel;

class TurnkeepChatMemoryTest extends IntegrationTestBase {

    private final ChatMemory memory = APPLICATION.getBean(ChatMemory.class);
    private final String conversationId = user + ":chat";
    private Duration clockOffset = Duration.ZERO;

    private ChatClientRequestSpec createRequest(String question) {
        return createRequest(createChatClientBuilder(), question);
    }

    private ChatClientRequestSpec createRequest(ChatClient.Builder builder, String question) {
        return builder.defaultAdvisors(MessageChatMemoryAdvisor.builder(memory).build())
                .build()
                .prompt(question)
                .advisors(spec -> spec.param(ChatMemory.CONVERSATION_ID, conversationId));
    }

    /** Unlike the auto-configured builder, this one has no {@code ReadTokenAdvisor}. */
    private static ChatClient.Builder createManualBuilder() {
        return ChatClient.builder(APPLICATION.getBean(ChatModel.class));
    }

    /** Starts a stream, which pauses after its first chunk. */
    private Iterator<String> startPausedStream(ChatClient.Builder builder) {
        var chunks = createRequest(builder, "A story").stream()
                .content()
                .toIterable()
                .iterator();
        assertThat(chunks.next()).isEqualTo("Once");
        return chunks;
    }

    private static void runInOtherThread(Runnable task) {
        CompletableFuture.runAsync(task, Thread::startVirtualThread).join();
    }

    private static List<Message> buildExchange(String question) {
        return List.of(new UserMessage(question), new AssistantMessage("Noted."));
    }

    @ParameterizedTest
    @EnumSource
    void worksWithMessageChatMemoryAdvisor(Mode mode) {
        mode.getReply(createRequest("我姓陈，以后叫我老陈就行。"));
        mode.getReply(createRequest("记住我住在杭州。"));
        client.flushUser(user);

        var facts = client.request("GET", "/v1/users/{user}/facts", null, user);
        assertThat(getLastPrompt()).containsExactly("我姓陈，以后叫我老陈就行。", "Noted.", "记住我住在杭州。");
        assertThat(facts.findValuesAsString("value")).containsExactlyInAnyOrder("老陈", "杭州");
    }

    @Test
    void rejectsOnlyTheOverlappingStreamThatReadErasedMessages() {
        memory.add(conversationId, buildExchange("My secret"));
        ScriptedModel.scriptReplies(ScriptedModel.PAUSED_REPLY);
        var chunks = startPausedStream(createChatClientBuilder());
        client.deleteUser(user);
        Mode.STREAM.getReply(createRequest("Hello"));
        ScriptedModel.releaseReplies();

        assertErasedSinceRead(() -> chunks.forEachRemaining(_ -> {}));
        assertThat(getStoredTexts()).containsExactly("Hello", "Noted.");
    }

    @Test
    void rejectsEveryOverlappingStreamThatMayHaveReadErasedMessages() {
        memory.add(conversationId, buildExchange("My secret"));
        ScriptedModel.scriptReplies(ScriptedModel.PAUSED_REPLY);
        var chunks = startPausedStream(createManualBuilder());
        client.deleteUser(user);
        assertErasedSinceRead(() -> Mode.STREAM.getReply(createRequest(createManualBuilder(), "Hello")));
        ScriptedModel.releaseReplies();

        assertErasedSinceRead(() -> chunks.forEachRemaining(_ -> {}));
        Mode.STREAM.getReply(createRequest(createManualBuilder(), "Again"));
        assertThat(getStoredTexts()).containsExactly("Hello", "Again", "Noted.");
    }

    @Test
    void acceptsAStreamAfterACancelledOneAndAnErasure() {
        ScriptedModel.scriptReplies(ScriptedModel.PAUSED_REPLY);
        createRequest("A story").stream().content().blockFirst();
        client.clearConversation(user, "chat");
        Mode.STREAM.getReply(createRequest("Hello"));

        assertThat(getStoredTexts()).containsExactly("Hello", "Noted.");
    }

    @Test
    void failsARetryThatWouldSkipTheMemory() {
        ScriptedModel.scriptReplies(Map.of("status", 400));

        assertThatIllegalStateException()
                .isThrownBy(
                        () -> createRequest("Hi").stream().content().retry(1).blockLast())
                .withMessageContaining("Flux.defer");
    }

    @Test
    void checksAReplyWhoseTokenWasEvicted() {
        var evictingMemory =
                new TurnkeepChatMemory(client, 20, ConversationRef::parse, new PendingReads(0, InstantSource.system()));
        evictingMemory.add(conversationId, buildExchange("My secret"));
        runInOtherThread(() -> evictingMemory.get(conversationId));
        evictingMemory.add(conversationId, buildExchange("Before"));
        runInOtherThread(() -> evictingMemory.get(conversationId));
        client.deleteUser(user);

        assertErasedSinceRead(() -> evictingMemory.add(conversationId, buildExchange("Repeat it")));
        evictingMemory.get(conversationId);
        evictingMemory.add(conversationId, buildExchange("Hello"));
    }

    /** Returns a memory that follows {@code clockOffset}, and has a pending read of an erased turn. */
    private ChatMemory createMemoryWithErasedRead() {
        var reads = new PendingReads(Long.MAX_VALUE, () -> Instant.now().plus(clockOffset));
        var clockedMemory = new TurnkeepChatMemory(client, 20, ConversationRef::parse, reads);
        clockedMemory.add(conversationId, buildExchange("My secret"));
        runInOtherThread(() -> clockedMemory.get(conversationId));
        client.deleteUser(user);
        return clockedMemory;
    }

    @Test
    void rejectsEveryReplyThatMayBeASlowOne() {
        ChatMemory clockedMemory = createMemoryWithErasedRead();
        clockOffset = Duration.ofHours(1);
        for (int attempt = 0; attempt < 2; attempt++) {
            runInOtherThread(() -> clockedMemory.get(conversationId));
            assertErasedSinceRead(() -> clockedMemory.add(conversationId, buildExchange("Repeat it")));
        }

        assertErasedSinceRead(() -> clockedMemory.add(conversationId, buildExchange("Repeat it")));
    }

    @Test
    void stopsRejectingRepliesForAnAbandonedRead() {
        ChatMemory clockedMemory = createMemoryWithErasedRead();
        runInOtherThread(() -> clockedMemory.get(conversationId));
        assertErasedSinceRead(() -> clockedMemory.add(conversationId, buildExchange("Hello")));
        clockOffset = Duration.ofMinutes(11);
        runInOtherThread(() -> clockedMemory.get(conversationId));
        clockedMemory.add(conversationId, buildExchange("Again"));

        assertThat(getStoredTexts()).containsExactly("Again", "Noted.");
    }

    @Test
    void storesAToolResultOnlyIfItsCallIsStored() {
        var call = AssistantMessage.builder()
                .content("")
                .toolCalls(List.of(new ToolCall("1", "function", "find", "{}")))
                .build();
        var result = ToolResponseMessage.builder()
                .responses(List.of(new ToolResponse("1", "find", "Found")))
                .build();
        memory.add(conversationId, List.of(new UserMessage("Look"), call));
        memory.add(conversationId, result);
        client.deleteUser(user);
        memory.get(conversationId);

        assertErasedSinceRead(() -> memory.add(conversationId, result));
    }

    @Test
    void rejectsOneReplyAfterAnErasure() {
        memory.add(conversationId, buildExchange("My secret"));
        memory.get(conversationId);
        client.deleteUser(user);

        assertErasedSinceRead(() -> memory.add(conversationId, buildExchange("Repeat it")));
        memory.add(conversationId, buildExchange("Hello"));
        assertThat(getStoredTexts()).containsExactly("Hello", "Noted.");
    }

    @Test
    void acceptsAReplyAfterItsOwnClear() {
        memory.add(conversationId, buildExchange("Old"));
        memory.get(conversationId);
        memory.clear(conversationId);
        memory.add(conversationId, buildExchange("New"));

        assertThat(getStoredTexts()).containsExactly("New", "Noted.");
    }

    @Test
    void rejectsAReplyAfterAnotherThreadsClear() {
        memory.add(conversationId, buildExchange("My secret"));
        memory.get(conversationId);
        runInOtherThread(() -> memory.clear(conversationId));

        assertErasedSinceRead(() -> memory.add(conversationId, buildExchange("Repeat it")));
    }

    @Test
    void returnsParallelToolCallsUnchanged() {
        var calls = List.of(new ToolCall("1", "function", "find", "{}"), new ToolCall("2", "function", "list", "{}"));
        var results = List.of(new ToolResponse("1", "find", "Found"), new ToolResponse("2", "list", "Listed"));
        List<Message> messages = List.of(
                new UserMessage("Look"),
                AssistantMessage.builder().content("").toolCalls(calls).build(),
                ToolResponseMessage.builder().responses(results).build());
        memory.add(conversationId, messages);

        assertThat(memory.get(conversationId)).isEqualTo(messages);
    }

    @Test
    void usesItsIdParserAndMessageLimit() {
        var customMemory = new TurnkeepChatMemory(client, 2, id -> new ConversationRef(user, id, "tutor"));
        customMemory.add("chat", buildExchange("First"));
        customMemory.add("chat", buildExchange("Second"));

        assertThat(getTexts(customMemory.get("chat"))).containsExactly("Second", "Noted.");
    }

    @ParameterizedTest
    @ValueSource(strings = {"default", "a:b:c", ":chat", "ada:", "ada:..", "a/b:chat", "ada:\ud800"})
    void rejectsAnInvalidId(String id) {
        assertThatIllegalArgumentException().isThrownBy(() -> memory.clear(id));
    }
}
