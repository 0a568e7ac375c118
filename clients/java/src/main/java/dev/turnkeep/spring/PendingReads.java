package dev.turnkeep.spring;

import java.lang.ref.WeakReference;
import java.time.Duration;
import java.time.Instant;
import java.time.InstantSource;
import java.util.ArrayList;
import java.util.BitSet;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.SequencedSet;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.messages.Message;

/**
 * Keeps the read token of each {@code ChatMemory.get} until {@link ReadTokenAdvisor} claims it or a reply is added.
 * That interface does not link the two calls, so a reply takes the read of its own thread. A reply that has none, such
 * as a stream's, is conditional on the oldest read that could be its own.
 */
final class PendingReads {

    // A slow reply looks like an abandoned read, so age alone never excludes a candidate. After it has been a candidate
    // of a rejected reply, its own has this long to arrive, which is the timeout of the providers' SDKs.
    private static final Duration REJECTION_PERIOD = Duration.ofMinutes(10);
    private static final Duration MIN_EVICTION_AGE = Duration.ofMinutes(10); // of a read whose question is stored
    private static final int OVERHEAD_BYTES_PER_READ = 400;
    private static final int FILTER_BIT_COUNT = 1 << 25;
    private static final ThreadLocal<@Nullable Read> CURRENT_READ = new ThreadLocal<>();

    private final Map<ConversationRef, List<Read>> readsByConversation = new HashMap<>();
    private final SequencedSet<Read> readsByAge = new LinkedHashSet<>();
    private final BitSet evictedConversations = new BitSet(); // by hash, so that its size is bounded
    private final long maxBytes;
    private final InstantSource clock;
    private long byteCount;
    private Instant oldestEvictedAt = Instant.MAX;

    static final class Read {
        final String token;
        private final PendingReads owner;
        private final ConversationRef conversation;
        private final Instant readAt;
        private @Nullable WeakReference<Message> question; // the message that was added directly after the read
        private boolean isShared; // it also stands for a newer read, whose token is no longer pending
        private @Nullable Instant rejectedAt; // when it was first a candidate of a rejected reply

        private Read(PendingReads owner, ConversationRef conversation, String token) {
            this.owner = owner;
            this.conversation = conversation;
            this.token = token;
            this.readAt = owner.clock.instant();
        }
    }

    /**
     * The reads from which a reply may derive, oldest first.
     *
     * @param uncertainSince if the first read's token may not cover the reply, the earliest time of its read
     */
    record Match(List<Read> reads, @Nullable Instant uncertainSince) {}

    PendingReads(long maxBytes, InstantSource clock) {
        this.maxBytes = maxBytes;
        this.clock = clock;
    }

    /** Removes and returns the token that this thread has read for the request that has {@code messages}. */
    static Optional<String> claimToken(List<Message> messages) {
        Read read = CURRENT_READ.get();
        Message question = read == null || read.question == null ? null : read.question.get();
        if (read == null || !containsInstance(messages, question)) {
            return Optional.empty();
        }
        read.owner.closeRead(read);
        return Optional.of(read.token);
    }

    synchronized void recordRead(ConversationRef conversation, String token) {
        findOwnRead(conversation).filter(read -> read.question == null).ifPresent(this::removeRead);
        var read = new Read(this, conversation, token);
        CURRENT_READ.set(read);
        addRead(read);
        evictReads();
    }

    synchronized void recordQuestion(ConversationRef conversation, Message question) {
        findOwnRead(conversation).ifPresent(read -> {
            read.question = new WeakReference<>(question);
            addRead(read); // in case it was evicted
        });
    }

    /** {@code includesQuestion} is true if the reply is added together with its question. */
    synchronized Match findReads(ConversationRef conversation, boolean includesQuestion) {
        Optional<Read> ownRead = findOwnRead(conversation).filter(_ -> !isInReactivePipeline());
        if (ownRead.isPresent()) {
            return new Match(List.of(ownRead.get()), null);
        }
        List<Read> allReads = readsByConversation.getOrDefault(conversation, List.of());
        boolean isQuestionStored = !includesQuestion && allReads.stream().anyMatch(read -> read.question != null);
        List<Read> reads = omitAbandonedReads(allReads.stream()
                .filter(read -> (read.question != null) == isQuestionStored)
                .toList());
        if (!isQuestionStored && evictedConversations.get(locateBit(conversation))) {
            return new Match(reads, oldestEvictedAt);
        }
        // For a reply without its question, the server also checks the turns that were appended after the oldest read.
        boolean isUncertain = includesQuestion && !reads.isEmpty() && (reads.size() > 1 || reads.getFirst().isShared);
        return new Match(reads, isUncertain ? reads.getFirst().readAt : null);
    }

    /** Closes the newest possible read, so that the other replies remain conditional on the oldest. */
    synchronized void recordReply(Match match) {
        match.reads().forEach(read -> read.isShared |= match.reads().size() > 1);
        match.reads().reversed().stream()
                .filter(read -> readsByAge.contains(read) || read.equals(CURRENT_READ.get()))
                .findFirst()
                .ifPresent(this::closeRead);
    }

    synchronized void recordRejection(Match match) {
        match.reads().forEach(read -> read.rejectedAt = Objects.requireNonNullElse(read.rejectedAt, clock.instant()));
        recordReply(match);
    }

    /** Discards the caller's read after its own erasure. The replies that other callers await are still rejected. */
    synchronized void discardOwnRead(ConversationRef conversation) {
        findOwnRead(conversation)
                .filter(read -> read.question == null || !isInReactivePipeline())
                .ifPresent(this::closeRead);
    }

    /** The thread holds its read, so eviction does not affect it. */
    private Optional<Read> findOwnRead(ConversationRef conversation) {
        return Optional.ofNullable(CURRENT_READ.get())
                .filter(read -> read.owner.equals(this) && read.conversation.equals(conversation));
    }

    private static List<Read> omitAbandonedReads(List<Read> reads) {
        return reads.stream()
                .filter(read -> read.rejectedAt == null
                        || read.rejectedAt.plus(REJECTION_PERIOD).isAfter(reads.getLast().readAt))
                .toList();
    }

    /** Keeps the reads whose model call may be running, because their replies are not checked against the filter. */
    private void evictReads() {
        Instant maxReadAt = clock.instant().minus(MIN_EVICTION_AGE);
        while (byteCount > maxBytes) {
            Read read = readsByAge.stream()
                    .filter(candidate -> candidate.question == null || candidate.readAt.isBefore(maxReadAt))
                    .findFirst()
                    .orElse(null);
            if (read == null) {
                return;
            }
            removeRead(read);
            evictedConversations.set(locateBit(read.conversation));
            if (read.readAt.isBefore(oldestEvictedAt)) {
                oldestEvictedAt = read.readAt;
            }
        }
    }

    private void addRead(Read read) {
        if (readsByAge.add(read)) {
            byteCount += read.token.length() + OVERHEAD_BYTES_PER_READ;
            readsByConversation
                    .computeIfAbsent(read.conversation, _ -> new ArrayList<>())
                    .add(read);
        }
    }

    private synchronized void closeRead(Read read) {
        removeRead(read);
        if (read.equals(CURRENT_READ.get())) {
            CURRENT_READ.remove();
        }
    }

    private void removeRead(Read read) {
        if (readsByAge.remove(read)) {
            byteCount -= read.token.length() + OVERHEAD_BYTES_PER_READ;
            readsByConversation.computeIfPresent(read.conversation, (_, reads) -> {
                reads.remove(read);
                return reads.isEmpty() ? null : reads;
            });
        }
    }

    private static int locateBit(ConversationRef conversation) {
        return Math.floorMod(conversation.hashCode(), FILTER_BIT_COUNT);
    }

    @SuppressWarnings("ReferenceEquality") // another request may have an equal message
    private static boolean containsInstance(List<Message> messages, @Nullable Message message) {
        return messages.stream().anyMatch(candidate -> candidate == message);
    }

    /** Reactor's threads serve several streams at once, so their last read may be another stream's. */
    private static boolean isInReactivePipeline() {
        return StackWalker.getInstance()
                .walk(frames -> frames.anyMatch(frame -> frame.getClassName().startsWith("reactor.")));
    }
}
