package dev.turnkeep.spring;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Collectors;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.AssistantMessage.ToolCall;
import org.springframework.ai.chat.messages.Message;
import org.springframework.ai.chat.messages.SystemMessage;
import org.springframework.ai.chat.messages.ToolResponseMessage;
import org.springframework.ai.chat.messages.ToolResponseMessage.ToolResponse;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.ai.content.Media;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.node.ArrayNode;
import tools.jackson.databind.node.JsonNodeFactory;
import tools.jackson.databind.node.ObjectNode;

/** Converts between Spring AI's messages and the OpenAI chat messages that Turnkeep stores. */
final class MessageCodec {

    private MessageCodec() {}

    static ArrayNode encode(List<Message> messages) {
        ArrayNode nodes = JsonNodeFactory.instance.arrayNode();
        for (Message message : messages) {
            switch (message) {
                case ToolResponseMessage results -> {
                    for (ToolResponse result : results.getResponses()) {
                        nodes.addObject()
                                .put("role", "tool")
                                .put("content", result.responseData())
                                .put("tool_call_id", result.id());
                    }
                }
                case UserMessage question
                when !question.getMedia().isEmpty() -> {
                    ArrayNode parts = nodes.addObject().put("role", "user").putArray("content");
                    parts.addObject().put("type", "text").put("text", getText(question));
                    question.getMedia().forEach(media -> parts.add(MediaCodec.encode(media)));
                }
                case AssistantMessage reply
                when reply.hasToolCalls() -> {
                    ArrayNode calls = addTextMessage(nodes, reply).putArray("tool_calls");
                    for (ToolCall call : reply.getToolCalls()) {
                        calls.addObject()
                                .put("id", call.id())
                                .put("type", "function")
                                .putObject("function")
                                .put("name", call.name())
                                .put("arguments", call.arguments());
                    }
                }
                default -> addTextMessage(nodes, message);
            }
        }
        return nodes;
    }

    static List<Message> decode(Iterable<JsonNode> nodes) {
        var messages = new ArrayList<Message>();
        var toolNames = new HashMap<String, String>();
        for (JsonNode node : nodes) {
            String text = extractText(node.path("content"));
            switch (node.required("role").asString()) {
                case "system", "developer" -> messages.add(new SystemMessage(text));
                case "assistant" -> messages.add(decodeReply(node, text, toolNames));
                case "tool" -> {
                    String id = node.required("tool_call_id").asString();
                    appendToolResult(messages, new ToolResponse(id, toolNames.getOrDefault(id, ""), text));
                }
                default -> messages.add(decodeQuestion(node, text));
            }
        }
        return messages;
    }

    static String getText(Message message) {
        return Objects.requireNonNullElse(message.getText(), "");
    }

    private static ObjectNode addTextMessage(ArrayNode nodes, Message message) {
        return nodes.addObject()
                .put("role", message.getMessageType().getValue())
                .put("content", getText(message));
    }

    private static UserMessage decodeQuestion(JsonNode node, String text) {
        List<Media> media = node.path("content")
                .valueStream()
                .flatMap(part -> MediaCodec.decode(part).stream())
                .toList();
        return UserMessage.builder().text(text).media(media).build();
    }

    /** Adds the names of the reply's tool calls to {@code toolNames}, by id. */
    private static AssistantMessage decodeReply(JsonNode node, String text, Map<String, String> toolNames) {
        var calls = new ArrayList<ToolCall>();
        for (JsonNode call : node.path("tool_calls")) {
            JsonNode tool = call.has("custom") ? call.path("custom") : call.path("function");
            String id = call.required("id").asString();
            String name = tool.path("name").asString("");
            toolNames.put(id, name);
            calls.add(new ToolCall(
                    id,
                    "function",
                    name,
                    tool.path("arguments").stringValueOpt().orElse("{}")));
        }
        return AssistantMessage.builder().content(text).toolCalls(calls).build();
    }

    /** Spring AI holds the results of parallel calls in one message. */
    private static void appendToolResult(List<Message> messages, ToolResponse result) {
        var results = new ArrayList<ToolResponse>();
        if (!messages.isEmpty() && messages.getLast() instanceof ToolResponseMessage previousMessage) {
            results.addAll(previousMessage.getResponses());
            messages.removeLast();
        }
        results.add(result);
        messages.add(ToolResponseMessage.builder().responses(results).build());
    }

    private static String extractText(JsonNode content) {
        return content.stringValueOpt()
                .orElseGet(() -> content.valueStream()
                        .flatMap(part -> part.path("text").stringValueOpt().stream())
                        .collect(Collectors.joining("\n")));
    }
}
