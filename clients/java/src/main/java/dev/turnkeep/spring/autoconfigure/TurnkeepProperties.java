package dev.turnkeep.spring.autoconfigure;

import dev.turnkeep.spring.ContextOptions;
import java.time.Duration;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.NestedConfigurationProperty;
import org.springframework.boot.context.properties.bind.DefaultValue;

/**
 * The {@code turnkeep.*} properties.
 *
 * @param url URL of the Turnkeep gateway. Required.
 * @param apiKey API key of the tenant. Required.
 * @param timeout Timeout of each attempt of a request.
 * @param maxRetries Maximum number of retries of a request.
 * @param context Options with which the advisor reads memory.
 */
@ConfigurationProperties("turnkeep")
public record TurnkeepProperties(
        @DefaultValue("") String url,
        @DefaultValue("") String apiKey,
        @DefaultValue("60s") Duration timeout,
        @DefaultValue("3") int maxRetries,
        @DefaultValue @NestedConfigurationProperty ContextOptions context) {

    /** Omits {@code apiKey}. */
    @Override
    public String toString() {
        return "TurnkeepProperties[url=" + url + "]";
    }
}
