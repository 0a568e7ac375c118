package dev.turnkeep.spring;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatExceptionOfType;

import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.UUID;
import java.util.function.BooleanSupplier;
import java.util.stream.Collectors;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Timeout;
import org.springframework.ai.chat.client.ChatClient;
import org.springframework.ai.chat.client.ChatClient.ChatClientRequestSpec;
import org.springframework.ai.chat.messages.Message;
import org.springframework.boot.WebApplicationType;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.context.ApplicationContext;

/** One auto-configured application for all tests. It reads Turnkeep's URL and key from the environment. */
@Timeout(120)
abstract class IntegrationTestBase {

    static final ApplicationContext APPLICATION = new SpringApplicationBuilder(Application.class)
            .web(WebApplicationType.NONE)
            .properties(
                    "logging.level.root=warn",
                    "spring.main.banner-mode=off",
                    "spring.ai.openai.base-url=${OPENAI_BASE_URL}",
                    "spring.ai.openai.api-key=${OPENAI_API_KEY}")
            .run();

    final TurnkeepClient client = APPLICATION.getBean(TurnkeepClient.class);
    final String user = "用户 " + UUID.randomUUID();

    @EnableAutoConfiguration
    static class Application {}

    enum Mode {
        CALL,
        STREAM;

        String getReply(ChatClientRequestSpec request) {
            return String.valueOf(
                    this == CALL
                            ? request.call().content()
                            : request.stream()
                                    .content()
                                    .collect(Collectors.joining())
                                    .block());
        }
    }

    @BeforeEach
    void resetModel() {
        ScriptedModel.scriptReplies();
    }

    static ChatClient.Builder createChatClientBuilder() {
        return APPLICATION.getBean(ChatClient.Builder.class);
    }

    static List<String> getTexts(List<Message> messages) {
        return messages.stream().map(MessageCodec::getText).toList();
    }

    List<String> getStoredTexts() {
        return getTexts(client.getMessages(user, "chat", 20));
    }

    static void assertErasedSinceRead(ThrowingCallable call) {
        assertThatExceptionOfType(TurnkeepException.class)
                .isThrownBy(call)
                .extracting(TurnkeepException::getCode)
                .isEqualTo(TurnkeepException.ERASED_SINCE_READ);
    }

    static void waitUntil(BooleanSupplier condition) throws InterruptedException {
        Instant deadline = Instant.now().plus(Duration.ofMinutes(1));
        while (!condition.getAsBoolean()) {
            assertThat(Instant.now()).isBefore(deadline);
            Thread.sleep(20);
        }
    }
}
