package dev.turnkeep.spring;

import dev.turnkeep.spring.TurnkeepClient.Context;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.messages.SystemMessage;
import org.springframework.ai.chat.messages.ToolResponseMessage;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.ai.chat.prompt.Prompt;

/**
 * The caller's prompt, split at the points where memory is inserted.
 *
 * @param examples the messages before the user's new ones. They are never stored
 * @param exchange the user's new messages, and the tool rounds that have followed them
 */
record PromptSections(List<SystemMessage> instructions, List<Message> examples, List<Message> exchange) {

    static PromptSections split(Prompt prompt) {
        List<Message> messages = prompt.getInstructions().stream()
                .filter(message -> !(message instanceof SystemMessage))
                .toList();
        int startIndex = findExchangeStart(messages);
        // A user message after the results of a tool loop that the caller runs continues that loop's exchange.
        while (endsWithPendingToolRound(messages.subList(0, startIndex))) {
            startIndex = findExchangeStart(messages.subList(0, startIndex));
        }
        return new PromptSections(
                prompt.getSystemMessages(),
                messages.subList(0, startIndex),
                messages.subList(startIndex, messages.size()));
    }

    String getQuestion() {
        int index = findLastUserIndex(exchange);
        return index < 0 ? "" : MessageCodec.getText(exchange.get(index));
    }

    /**
     * Returns the prompt's messages with {@code context} inserted.
     *
     * @param keepsQuestion whether recalled text goes into the system message. Before the question, it leaves the
     *     prompt's prefix cacheable
     */
    List<Message> insertContext(Context context, boolean keepsQuestion) {
        var messages = new ArrayList<Message>(instructions);
        String memoryText = joinParagraphs(context.memoryBlock(), keepsQuestion ? context.recalledText() : "");
        if (!memoryText.isEmpty()) {
            // The last system message is extended, because many providers reject an additional one.
            SystemMessage lastMessage =
                    messages.isEmpty() ? new SystemMessage("") : (SystemMessage) messages.removeLast();
            messages.add(lastMessage
                    .mutate()
                    .text(joinParagraphs(MessageCodec.getText(lastMessage), memoryText))
                    .build());
        }
        if (!isResentHistory(context.window())) {
            messages.addAll(examples);
        }
        messages.addAll(context.window());
        messages.addAll(exchange);
        if (!keepsQuestion && !context.recalledText().isEmpty()) {
            int index = findLastUserIndex(messages);
            var question = (UserMessage) messages.get(index);
            messages.set(
                    index,
                    question.mutate()
                            .text(context.recalledText() + getQuestion())
                            .build());
        }
        return messages;
    }

    /** Whether {@code examples} end with the last question and reply of {@code window}, which then replaces them. */
    private boolean isResentHistory(List<Message> window) {
        return !examples.isEmpty() && describeLastExchange(examples).equals(describeLastExchange(window));
    }

    private static List<String> describeLastExchange(List<Message> messages) {
        int index = findLastUserIndex(messages);
        return index < 0
                ? List.of()
                : Stream.of(messages.get(index), messages.getLast())
                        .map(message -> MessageCodec.getText(message).strip())
                        .toList();
    }

    private static int findExchangeStart(List<Message> messages) {
        int index = Math.max(0, findLastUserIndex(messages));
        while (index > 0 && messages.get(index - 1) instanceof UserMessage) {
            index--;
        }
        return index;
    }

    private static boolean endsWithPendingToolRound(List<Message> messages) {
        return messages.size() > 1
                && messages.getLast() instanceof ToolResponseMessage
                && messages.get(messages.size() - 2).getMetadata().containsKey(PendingTurn.READ_TOKEN_KEY);
    }

    private static int findLastUserIndex(List<Message> messages) {
        int index = messages.size() - 1;
        while (index >= 0 && !(messages.get(index) instanceof UserMessage)) {
            index--;
        }
        return index;
    }

    private static String joinParagraphs(String... paragraphs) {
        return Stream.of(paragraphs).filter(text -> !text.isEmpty()).collect(Collectors.joining("\n\n"));
    }
}
