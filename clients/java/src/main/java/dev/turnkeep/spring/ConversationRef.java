package dev.turnkeep.spring;

import org.jspecify.annotations.Nullable;

/**
 * Identifies a conversation.
 *
 * @param user the id of its user
 * @param conversation its id, which is unique for that user
 * @param agent the agent that it belongs to, or null to use that of the stored conversation
 */
public record ConversationRef(
        String user, String conversation, @Nullable String agent) {

    public ConversationRef(String user, String conversation) {
        this(user, conversation, null);
    }

    /**
     * Parses {@code user:conversation}, which is the format of {@code turnkeep import --id-format user:session}.
     *
     * @throws IllegalArgumentException unless {@code id} has exactly one colon, because a guess could mix users
     */
    public static ConversationRef parse(String id) {
        String[] parts = id.split(":", -1);
        if (parts.length != 2) {
            throw new IllegalArgumentException("conversationId must have the form user:conversation, but has %d colons."
                    .formatted(parts.length - 1));
        }
        return new ConversationRef(parts[0], parts[1]);
    }
}
