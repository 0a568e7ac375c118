package dev.turnkeep.spring;

import dev.turnkeep.spring.TurnkeepClient.NewTurn;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.model.ChatResponse;
import org.springframework.ai.chat.model.Generation;

/** Collects the reply to one request, and yields its turn at most once. A stream can end and be cancelled at once. */
final class PendingTurn {

    static final String READ_TOKEN_KEY = "turnkeep_read_token";

    private final List<Message> exchange;
    private final AdvisorParameters parameters;
    private final String readToken;
    private final StringBuilder replyText = new StringBuilder();
    private boolean isStorable;

    PendingTurn(List<Message> exchange, AdvisorParameters parameters, String contextReadToken) {
        this.exchange = exchange;
        this.parameters = parameters;
        this.readToken = exchange.stream()
                .flatMap(message -> Optional.ofNullable(message.getMetadata().get(READ_TOKEN_KEY)).stream())
                .map(String::valueOf)
                .findFirst()
                .orElse(contextReadToken);
        this.isStorable = !parameters.isReadOnly();
    }

    /** Records a whole response, or one chunk of a stream. Only the first choice is stored. */
    synchronized void recordResponse(@Nullable ChatResponse response) {
        List<AssistantMessage> outputs = response == null
                ? List.of()
                : response.getResults().stream().map(Generation::getOutput).toList();
        for (AssistantMessage output : outputs) {
            if (output.hasToolCalls()) {
                // The caller executes the tools, and sends this message again. That request stores the whole exchange,
                // conditional on this request's read.
                output.getMetadata().put(READ_TOKEN_KEY, readToken);
                isStorable = false;
            }
        }
        outputs.stream()
                .filter(output -> !isReasoning(output.getMetadata()))
                .findFirst()
                .ifPresent(output -> replyText.append(MessageCodec.getText(output)));
    }

    /** Returns the turn to store. An interrupted one is stored only if the caller has received some text. */
    synchronized Optional<NewTurn> finish(boolean isInterrupted) {
        boolean shouldStore = isStorable && !(isInterrupted && replyText.isEmpty());
        isStorable = false;
        if (!shouldStore) {
            return Optional.empty();
        }
        var messages = new ArrayList<>(exchange);
        if (!messages.isEmpty() && messages.getLast() instanceof AssistantMessage prefill) {
            replyText.insert(0, MessageCodec.getText(prefill));
            messages.removeLast();
        }
        messages.add(new AssistantMessage(replyText.toString()));
        return Optional.of(new NewTurn(messages, readToken, parameters.turnId(), parameters.timezone(), isInterrupted));
    }

    /** Spring AI's Gemini and Anthropic models return reasoning as a separate generation, with these keys. */
    private static boolean isReasoning(Map<String, Object> metadata) {
        return Boolean.TRUE.equals(metadata.get("isThought"))
                || Boolean.TRUE.equals(metadata.get("thinking"))
                || metadata.containsKey("signature")
                || metadata.containsKey("data");
    }
}
