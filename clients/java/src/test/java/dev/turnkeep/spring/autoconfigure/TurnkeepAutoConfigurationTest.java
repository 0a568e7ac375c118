package dev.turnkeep.spring.autoconfigure;

import static org.assertj.core.api.Assertions.assertThat;

import dev.turnkeep.spring.ContextOptions;
import dev.turnkeep.spring.TurnkeepChatMemory;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.springframework.ai.chat.memory.ChatMemory;
import org.springframework.ai.chat.memory.MessageWindowChatMemory;
import org.springframework.boot.autoconfigure.AutoConfigurations;
import org.springframework.boot.test.context.runner.ApplicationContextRunner;

class TurnkeepAutoConfigurationTest {

    private final ApplicationContextRunner runner = new ApplicationContextRunner()
            .withConfiguration(AutoConfigurations.of(TurnkeepAutoConfiguration.class))
            .withPropertyValues("turnkeep.url=http://127.0.0.1:8420", "turnkeep.api-key=key");

    @Test
    void bindsTheContextOptions() {
        runner.withPropertyValues("turnkeep.context.max-tokens=500", "turnkeep.context.scope=conversation")
                .run(context -> assertThat(
                                context.getBean(TurnkeepProperties.class).context())
                        .isEqualTo(new ContextOptions(500, null, ContextOptions.Scope.CONVERSATION)));
    }

    @Test
    void keepsTheApplicationsOwnChatMemory() {
        runner.withBean(
                        ChatMemory.class,
                        () -> MessageWindowChatMemory.builder().build())
                .run(context -> assertThat(context).doesNotHaveBean(TurnkeepChatMemory.class));
    }

    @ParameterizedTest
    @CsvSource({"turnkeep.url, ''", "turnkeep.url, localhost:8420", "turnkeep.api-key, a secret", "turnkeep.timeout, 0s"
    })
    void namesAnInvalidProperty(String name, String value) {
        runner.withPropertyValues(name + "=" + value)
                .run(context -> assertThat(context)
                        .getFailure()
                        .rootCause()
                        .hasMessageStartingWith(name)
                        .hasMessageNotContaining("secret"));
    }
}
