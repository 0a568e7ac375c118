package dev.turnkeep.spring;

import java.util.List;
import org.springframework.ai.chat.messages.Message;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/** The server's limits on a turn. Checking them first avoids a model call whose reply could not be stored. */
final class TurnLimits {

    private static final int MAX_BODY_BYTES = 32 * 1024 * 1024;
    private static final int MAX_MESSAGES_PER_TURN = 1_000;

    private TurnLimits() {}

    /** Throws the error of the server if no turn can hold {@code input} and a reply. */
    static void validateInput(List<Message> input) {
        JsonNode messages = MessageCodec.encode(input);
        if (messages.size() >= MAX_MESSAGES_PER_TURN) {
            String message = "The input has %d messages (limit %d, including the reply)."
                    .formatted(messages.size(), MAX_MESSAGES_PER_TURN);
            throw new TurnkeepException(message, 400, "invalid_request", "messages");
        }
        int byteCount = JsonMapper.shared().writeValueAsBytes(messages).length;
        if (byteCount >= MAX_BODY_BYTES) {
            String message = "The input is %d bytes as JSON (limit %d, including the reply)."
                    .formatted(byteCount, MAX_BODY_BYTES);
            throw new TurnkeepException(message, 413, "request_too_large", "messages");
        }
    }
}
