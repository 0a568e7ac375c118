package dev.turnkeep.spring.autoconfigure;

import dev.turnkeep.spring.ReadTokenAdvisor;
import dev.turnkeep.spring.TurnkeepAdvisor;
import dev.turnkeep.spring.TurnkeepChatMemory;
import dev.turnkeep.spring.TurnkeepClient;
import org.springframework.ai.chat.client.ChatClientBuilderCustomizer;
import org.springframework.ai.chat.memory.ChatMemory;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.context.annotation.Bean;

/**
 * Defines the client, the advisor and the {@link ChatMemory}. A missing property fails the application's start, because
 * Spring AI would otherwise fall back to a memory that is lost on restart.
 */
@AutoConfiguration(beforeName = "org.springframework.ai.model.chat.memory.autoconfigure.ChatMemoryAutoConfiguration")
@EnableConfigurationProperties(TurnkeepProperties.class)
public final class TurnkeepAutoConfiguration {

    @Bean
    @ConditionalOnMissingBean
    TurnkeepClient turnkeepClient(TurnkeepProperties properties) {
        return new TurnkeepClient(properties.url(), properties.apiKey(), properties.timeout(), properties.maxRetries());
    }

    @Bean
    @ConditionalOnMissingBean
    TurnkeepAdvisor turnkeepAdvisor(TurnkeepClient client, TurnkeepProperties properties) {
        return new TurnkeepAdvisor(client, properties.context());
    }

    @Bean
    @ConditionalOnMissingBean(ChatMemory.class)
    TurnkeepChatMemory turnkeepChatMemory(TurnkeepClient client) {
        return new TurnkeepChatMemory(client);
    }

    @Bean
    ChatClientBuilderCustomizer turnkeepReadTokenCustomizer() {
        return builder -> builder.defaultAdvisors(new ReadTokenAdvisor());
    }
}
