package dev.turnkeep.spring;

import java.time.ZoneId;
import java.util.Objects;
import java.util.Set;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.client.ChatClientRequest;
import org.springframework.util.Assert;

/** The parameters that one request passes to {@link TurnkeepAdvisor}. */
record AdvisorParameters(
        ConversationRef conversation,
        @Nullable String turnId,
        @Nullable String timezone,
        boolean isReadOnly) {

    private static final Set<String> TIMEZONE_NAMES = ZoneId.getAvailableZoneIds();

    AdvisorParameters {
        Assert.isTrue(
                timezone == null || TIMEZONE_NAMES.contains(timezone),
                "TurnkeepAdvisor.TIMEZONE must be an IANA time zone name, such as Asia/Shanghai or UTC.");
    }

    static AdvisorParameters parse(ChatClientRequest request) {
        return new AdvisorParameters(
                new ConversationRef(
                        requireParameter(request, TurnkeepAdvisor.USER_ID, "USER_ID"),
                        requireParameter(request, TurnkeepAdvisor.CONVERSATION_ID, "CONVERSATION_ID"),
                        findParameter(request, TurnkeepAdvisor.AGENT_ID)),
                findParameter(request, TurnkeepAdvisor.TURN_ID),
                findParameter(request, TurnkeepAdvisor.TIMEZONE),
                Boolean.parseBoolean(findParameter(request, TurnkeepAdvisor.READ_ONLY)));
    }

    private static @Nullable String findParameter(ChatClientRequest request, String key) {
        return Objects.toString(request.context().get(key), null);
    }

    private static String requireParameter(ChatClientRequest request, String key, String constantName) {
        String value = findParameter(request, key);
        Assert.notNull(
                value,
                () -> "The advisor parameter TurnkeepAdvisor." + constantName
                        + " is missing. It has no default, because a shared id would mix users' memories.");
        return value;
    }
}
