package dev.turnkeep.spring;

import org.jspecify.annotations.Nullable;

/**
 * Options for reading memory. A null value selects the default.
 *
 * @param maxTokens Token budget for memory. Defaults to the tenant's context_tokens.
 * @param recall Whether to add older memory that is relevant to the question. Defaults to the tenant's recall.
 * @param scope Source of memory. Defaults to all of the user's conversations.
 */
public record ContextOptions(
        @Nullable Integer maxTokens,
        @Nullable Boolean recall,
        @Nullable Scope scope) {

    public static final ContextOptions DEFAULTS = new ContextOptions(null, null, null);

    /** The conversations from which a prompt may draw. */
    public enum Scope {
        USER,
        CONVERSATION
    }
}
