package dev.turnkeep.spring;

import static dev.turnkeep.spring.ScriptedModel.PAUSED_REPLY;
import static dev.turnkeep.spring.ScriptedModel.WEATHER_CALL;
import static dev.turnkeep.spring.ScriptedModel.getLastPrompt;
import static dev.turnkeep.spring.ScriptedModel.scriptReplies;
import static java.util.Objects.requireNonNull;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatException;
import static org.assertj.core.api.Assertions.assertThatExceptionOfType;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.time.ZoneOffset;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.springframework.ai.chat.client.AdvisorParams;
import org.springframework.ai.chat.client.ChatClient;
import org.springframework.ai.chat.client.ChatClient.ChatClientRequestSpec;
import org.springframework.ai.chat.client.ChatClientRequest;
import org.springframework.ai.chat.client.ChatClientResponse;
import org.springframework.ai.chat.client.advisor.SimpleLoggerAdvisor;
import org.springframework.ai.chat.client.advisor.api.Advisor;
import org.springframework.ai.chat.client.advisor.api.AdvisorChain;
import org.springframework.ai.chat.client.advisor.api.BaseAdvisor;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.messages.ToolResponseMessage;
import org.springframework.ai.chat.messages.ToolResponseMessage.ToolResponse;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.ai.chat.model.ChatModel;
import org.springframework.ai.chat.model.ChatResponse;
import org.springframework.ai.chat.model.Generation;
import org.springframework.ai.content.Media;
import org.springframework.ai.tool.annotation.Tool;

class TurnkeepAdvisorTest extends IntegrationTestBase {

    private static final String CITY_QUESTION = "你还记得我住在哪里吗？";
    private static final String UMBRELLA_QUESTION = "Where is the umbrella from Lisbon?";

    private final TurnkeepAdvisor advisor = APPLICATION.getBean(TurnkeepAdvisor.class);
    private final ChatClient chatClient =
            createChatClientBuilder().defaultAdvisors(advisor).build();

    record WeatherTool(Runnable sideEffect) {
        @Tool(description = "Returns the weather of a city.")
        String getWeather(String city) {
            sideEffect.run();
            return "Sunny in " + city;
        }
    }

    record CallbackAdvisor(Runnable callback) implements BaseAdvisor {
        @Override
        public ChatClientRequest before(ChatClientRequest request, AdvisorChain chain) {
            callback.run();
            return request;
        }

        @Override
        public ChatClientResponse after(ChatClientResponse response, AdvisorChain chain) {
            return response;
        }

        @Override
        public int getOrder() {
            return 0;
        }
    }

    private ChatClientRequestSpec createRequest(String userId, String conversationId) {
        return chatClient
                .prompt()
                .advisors(spec -> spec.param(TurnkeepAdvisor.USER_ID, userId)
                        .param(TurnkeepAdvisor.CONVERSATION_ID, conversationId));
    }

    private ChatClientRequestSpec createRequest(String question) {
        return createRequest(user, "chat").user(question);
    }

    @ParameterizedTest
    @EnumSource
    void remembersOneUserAcrossConversations(Mode mode) {
        mode.getReply(createRequest("我姓陈，以后叫我老陈就行。"));
        mode.getReply(createRequest("记住我住在杭州。"));
        mode.getReply(createRequest(CITY_QUESTION));
        assertThat(getLastPrompt()).endsWith("我姓陈，以后叫我老陈就行。", "Noted.", "记住我住在杭州。", "Noted.", CITY_QUESTION);
        client.flushUser(user);

        mode.getReply(createRequest(user, "second").system("Be brief.").user(CITY_QUESTION));
        assertThat(getLastPrompt()).hasSize(2);
        assertThat(getLastPrompt().getFirst()).startsWith("Be brief.\n\n").contains("老陈", "杭州");

        mode.getReply(createRequest(user + "2", "chat").user(CITY_QUESTION));
        assertThat(getLastPrompt()).containsExactly(CITY_QUESTION);
    }

    @Test
    void addsTheSummary() {
        for (int index = 1; index <= 5; index++) {
            Mode.CALL.getReply(createRequest("Question " + index));
        }
        client.flushUser(user);
        Mode.CALL.getReply(createRequest("Next"));

        assertThat(getLastPrompt().getFirst()).contains("summary", "Question 1");
    }

    @ParameterizedTest
    @EnumSource
    void storesOneTurnForAToolLoop(Mode mode) {
        mode.getReply(createRequest("Hi"));
        scriptReplies(WEATHER_CALL, "It is sunny.");

        assertThat(mode.getReply(createRequest("Weather?").tools(new WeatherTool(() -> {}))))
                .isEqualTo("It is sunny.");
        assertThat(getLastPrompt()).containsExactly("Hi", "Noted.", "Weather?", "", "\"Sunny in Lisbon\"");
        assertThat(getStoredTexts()).containsExactly("Hi", "Noted.", "Weather?", "It is sunny.");
    }

    @ParameterizedTest
    @EnumSource
    void rejectsAReplyAfterAnErasure(Mode mode) {
        mode.getReply(createRequest("My secret"));
        scriptReplies(WEATHER_CALL);

        var tool = new WeatherTool(() -> client.deleteUser(user));
        assertErasedSinceRead(() -> mode.getReply(createRequest("Weather?").tools(tool)));
        assertThat(getStoredTexts()).isEmpty();
    }

    /** Makes the first request of a tool loop that the caller runs, and returns the messages of the second. */
    private List<Message> executeToolManually() {
        scriptReplies(WEATHER_CALL);
        ChatResponse response = createRequest("Weather?")
                .advisors(AdvisorParams.toolCallingAdvisorAutoRegister(false))
                .call()
                .chatResponse();
        AssistantMessage call =
                requireNonNull(requireNonNull(response).getResult()).getOutput();
        var result = new ToolResponse(call.getToolCalls().getFirst().id(), "getWeather", "Sunny");
        return List.of(
                new UserMessage("Weather?"),
                call,
                ToolResponseMessage.builder().responses(List.of(result)).build());
    }

    @Test
    void storesAManualToolLoopOnce() {
        Mode.CALL.getReply(createRequest(user, "chat").messages(executeToolManually()));
        Mode.CALL.getReply(createRequest("Thanks"));

        assertThat(getLastPrompt()).containsExactly("Weather?", "", "Sunny", "Noted.", "Thanks");
    }

    @Test
    void storesAManualToolLoopThatAUserMessageFollows() {
        Mode.CALL.getReply(createRequest("Be brief.").messages(executeToolManually()));
        Mode.CALL.getReply(createRequest("Thanks"));

        assertThat(getLastPrompt()).containsSubsequence("Weather?", "Sunny", "Be brief.", "Noted.", "Thanks");
    }

    @Test
    void rejectsAManualToolLoopAfterAnErasure() {
        Mode.CALL.getReply(createRequest("My secret"));
        List<Message> messages = executeToolManually();
        client.deleteConversation(user, "chat");

        assertErasedSinceRead(
                () -> Mode.CALL.getReply(createRequest(user, "chat").messages(messages)));
    }

    @ParameterizedTest
    @EnumSource
    void regeneratesATurnByItsId(Mode mode) {
        scriptReplies("First", "Second");
        mode.getReply(createRequest("Hi").advisors(spec -> spec.param(TurnkeepAdvisor.TURN_ID, 1)));
        mode.getReply(createRequest("Hi").advisors(spec -> spec.param(TurnkeepAdvisor.TURN_ID, 1)));

        assertThat(getLastPrompt()).containsExactly("Hi");
        assertThat(getStoredTexts()).containsExactly("Hi", "Second");
    }

    @ParameterizedTest
    @EnumSource
    void storesNothingIfTheProviderFails(Mode mode) {
        scriptReplies(Map.of("status", 400));

        assertThatException().isThrownBy(() -> mode.getReply(createRequest("Hi")));
        assertThat(getStoredTexts()).isEmpty();
    }

    @Test
    void addsMemoryToEveryRetryOfAStream() {
        Mode.CALL.getReply(createRequest("Hi"));
        scriptReplies(Map.of("status", 400), Map.of("status", 400), Map.of("status", 400), "Sunny.");
        createRequest("Weather?").stream().content().retry(3).blockLast();

        assertThat(getLastPrompt()).containsExactly("Hi", "Noted.", "Weather?");
        assertThat(getStoredTexts()).containsExactly("Hi", "Noted.", "Weather?", "Sunny.");
    }

    @Test
    void storesTheRetryOfACall() {
        scriptReplies(Map.of("status", 400), "Sunny.");
        var response = createRequest("Weather?").call();
        assertThatException().isThrownBy(response::content);
        response.content();

        assertThat(getStoredTexts()).containsExactly("Weather?", "Sunny.");
    }

    @Test
    void failsARetryThatWouldSkipAPrecedingAdvisor() {
        scriptReplies(Map.of("status", 400));
        var request = createRequest("Hi").advisors(new SimpleLoggerAdvisor(advisor.getOrder() - 1));

        assertThatIllegalStateException()
                .isThrownBy(() -> request.stream().content().retry(3).blockLast())
                .withMessageContaining("Flux.defer");
    }

    @ParameterizedTest
    @EnumSource
    void keepsTheSequenceOfAdvisorsWithEqualOrder(Mode mode) {
        var names = new CopyOnWriteArrayList<String>();
        List<Advisor> advisors = Stream.of("first", "second")
                .<Advisor>map(name -> new CallbackAdvisor(() -> names.add(name)))
                .toList();
        mode.getReply(createChatClientBuilder().build().prompt("Hi").advisors(advisors));
        var expectedNames = List.copyOf(names);
        names.clear();
        mode.getReply(createRequest("Hi").advisors(advisors));

        assertThat(names).hasSize(2).isEqualTo(expectedNames);
    }

    @ParameterizedTest
    @EnumSource
    void refusesAnOversizedInputBeforeTheModelCall(Mode mode) {
        var image = Media.builder()
                .mimeType(Media.Format.IMAGE_PNG)
                .data(new byte[24 * 1024 * 1024])
                .build();
        var question = UserMessage.builder().text("Look").media(image).build();

        assertThatExceptionOfType(TurnkeepException.class)
                .isThrownBy(() -> mode.getReply(createRequest(user, "chat").messages(question)))
                .extracting(TurnkeepException::getStatus)
                .isEqualTo(413);
        assertThat(getLastPrompt()).isEmpty();
    }

    @Test
    void refusesTooManyMessagesBeforeTheModelCall() {
        var request = createRequest(user, "chat").messages(Collections.<Message>nCopies(1_000, new UserMessage("Hi")));

        assertThatExceptionOfType(TurnkeepException.class).isThrownBy(() -> Mode.CALL.getReply(request));
        assertThat(getLastPrompt()).isEmpty();
    }

    @Test
    void refusesAnOffsetAsTheTimezone() {
        var request = createRequest("Hi").advisors(spec -> spec.param(TurnkeepAdvisor.TIMEZONE, ZoneOffset.ofHours(8)));

        assertThatIllegalArgumentException()
                .isThrownBy(() -> Mode.CALL.getReply(request))
                .withMessageContaining("TIMEZONE");
    }

    @ParameterizedTest
    @EnumSource
    void requiresBothIds(Mode mode) {
        assertThatIllegalArgumentException()
                .isThrownBy(() -> mode.getReply(chatClient.prompt("Hi")))
                .withMessageContaining("USER_ID");
        assertThatIllegalArgumentException()
                .isThrownBy(() -> mode.getReply(
                        chatClient.prompt("Hi").advisors(spec -> spec.param(TurnkeepAdvisor.USER_ID, user))))
                .withMessageContaining("CONVERSATION_ID");
    }

    @Test
    void storesACancelledStreamAsInterrupted() throws InterruptedException {
        scriptReplies(PAUSED_REPLY);
        createRequest("A story").stream().content().blockFirst();
        waitUntil(() -> !getStoredTexts().isEmpty());

        var turns = client.request("GET", "/v1/users/{user}/conversations/chat/turns", null, user);
        assertThat(getStoredTexts()).containsExactly("A story", "Once");
        assertThat(turns.at("/data/0/interrupted").asBoolean()).isTrue();
    }

    @Test
    void sendsExamplesButDoesNotStoreThem() {
        Mode.CALL.getReply(createRequest("Hi"));
        Mode.CALL.getReply(createRequest("New").messages(new UserMessage("Example"), new AssistantMessage("Answer")));

        assertThat(getLastPrompt()).containsExactly("Example", "Answer", "Hi", "Noted.", "New");
        assertThat(getStoredTexts()).containsExactly("Hi", "Noted.", "New", "Noted.");
    }

    @Test
    void sendsResentHistoryOnce() {
        Mode.CALL.getReply(createRequest("Hi"));
        Mode.CALL.getReply(createRequest("New").messages(new UserMessage("Hi"), new AssistantMessage("Noted.")));

        assertThat(getLastPrompt()).containsExactly("Hi", "Noted.", "New");
    }

    @Test
    void storesNothingIfReadOnly() {
        Mode.CALL.getReply(createRequest("Hi"));
        Mode.CALL.getReply(createRequest("Title?").advisors(spec -> spec.param(TurnkeepAdvisor.READ_ONLY, true)));

        assertThat(getLastPrompt()).containsExactly("Hi", "Noted.", "Title?");
        assertThat(getStoredTexts()).containsExactly("Hi", "Noted.");
    }

    private void storeUmbrellaLocation() {
        Mode.CALL.getReply(createRequest(user, "old").user("The umbrella from Lisbon is in the blue suitcase."));
        client.flushUser(user);
    }

    @Test
    void putsRecalledTextBeforeTheQuestion() {
        storeUmbrellaLocation();
        Mode.CALL.getReply(createRequest(UMBRELLA_QUESTION));

        assertThat(getLastPrompt().getLast()).contains("blue suitcase").endsWith(UMBRELLA_QUESTION);
        assertThat(getStoredTexts()).containsExactly(UMBRELLA_QUESTION, "Noted.");
    }

    @Test
    void leavesTheQuestionUnchangedForALaterAdvisor() {
        storeUmbrellaLocation();
        Mode.CALL.getReply(createRequest(UMBRELLA_QUESTION).advisors(new SimpleLoggerAdvisor()));

        assertThat(getLastPrompt().getFirst()).contains("blue suitcase");
        assertThat(getLastPrompt().getLast()).isEqualTo(UMBRELLA_QUESTION);
    }

    @Test
    void addsOnlyTheMemoriesOfItsAgent() {
        client.request("POST", "/v1/users/{user}/memories", Map.of("text", "Studies Latin", "agent", "tutor"), user);
        client.request("POST", "/v1/users/{user}/memories", Map.of("text", "Runs marathons", "agent", "coach"), user);
        Mode.CALL.getReply(createRequest("Hi").advisors(spec -> spec.param(TurnkeepAdvisor.AGENT_ID, "tutor")));

        var conversation = client.request("GET", "/v1/users/{user}/conversations/chat", null, user);
        assertThat(getLastPrompt().getFirst()).contains("Latin").doesNotContain("marathons");
        assertThat(conversation.path("agent").asString()).isEqualTo("tutor");
    }

    @Test
    void sendsTheAttachmentsOfEarlierTurns() {
        Media image = Media.builder()
                .mimeType(Media.Format.IMAGE_PNG)
                .data(new byte[] {1, 2})
                .build();
        Media document = Media.builder()
                .mimeType(Media.Format.DOC_PDF)
                .data(new byte[] {3})
                .name("a.pdf")
                .build();
        Mode.CALL.getReply(
                createRequest(user, "chat").user(spec -> spec.text("Look").media(image, document)));
        String expectedContent = getLastPrompt().getFirst();
        Mode.CALL.getReply(createRequest("Again"));

        assertThat(getLastPrompt().getFirst()).isEqualTo(expectedContent).contains("image/png", "a.pdf");
    }

    @Test
    void doesNotStoreReasoningAsTheReply() {
        var reasoning = AssistantMessage.builder()
                .content("Hmm")
                .properties(Map.of("signature", "1"))
                .build();
        ChatModel model = _ ->
                new ChatResponse(List.of(new Generation(reasoning), new Generation(new AssistantMessage("Hello"))));
        Mode.CALL.getReply(ChatClient.create(model)
                .prompt("Hi")
                .advisors(spec -> spec.advisors(advisor)
                        .param(TurnkeepAdvisor.USER_ID, user)
                        .param(TurnkeepAdvisor.CONVERSATION_ID, "chat")));

        assertThat(getStoredTexts()).containsExactly("Hi", "Hello");
    }
}
