package dev.turnkeep.spring;

import java.util.Deque;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;
import org.springframework.ai.chat.client.ChatClientRequest;
import org.springframework.ai.chat.client.ChatClientResponse;
import org.springframework.ai.chat.client.advisor.DefaultAroundAdvisorChain;
import org.springframework.ai.chat.client.advisor.api.Advisor;
import org.springframework.ai.chat.client.advisor.api.AdvisorChain;
import org.springframework.ai.chat.client.advisor.api.CallAdvisor;
import org.springframework.ai.chat.client.advisor.api.CallAdvisorChain;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisor;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisorChain;
import org.springframework.ai.chat.client.advisor.observation.AdvisorObservationConvention;
import org.springframework.beans.DirectFieldAccessor;
import reactor.core.publisher.Flux;

/**
 * Keeps a repeated request, such as that of {@code Flux.retry}, from reaching the model without memory.
 *
 * <p>Spring AI builds one chain for each request, and pops each advisor from a deque as it runs. A repetition therefore
 * starts at whichever advisor is left. No public method resets that deque, so this class accesses the private field.
 */
final class AdvisorChains {

    private AdvisorChains() {}

    /**
     * Returns a new chain of the advisors that follow {@code advisor}. If {@code advisor} is the first, a repetition of
     * the request starts with it. Otherwise a repetition fails, because it would skip the preceding advisors.
     */
    static CallAdvisorChain detachCallsAfter(CallAdvisor advisor, CallAdvisorChain chain) {
        var remainder = detachAfter(advisor, chain, chain.getCallAdvisors(), "callAdvisors");
        return remainder == null ? chain : remainder;
    }

    /** The equivalent of {@link #detachCallsAfter} for a stream. */
    static StreamAdvisorChain detachStreamsAfter(StreamAdvisor advisor, StreamAdvisorChain chain) {
        var remainder = detachAfter(advisor, chain, chain.getStreamAdvisors(), "streamAdvisors");
        return remainder == null ? chain : remainder;
    }

    /** Returns null if {@code chain} is of another implementation, which has no deque in {@code fieldName}. */
    private static @Nullable DefaultAroundAdvisorChain detachAfter(
            Advisor advisor, AdvisorChain chain, List<? extends Advisor> advisors, String fieldName) {
        var fields = new DirectFieldAccessor(chain);
        int index = advisors.indexOf(advisor);
        if (index < 0
                || !(chain instanceof DefaultAroundAdvisorChain)
                || !Deque.class.equals(fields.getPropertyType(fieldName))) {
            return null;
        }
        @SuppressWarnings("unchecked")
        var pendingAdvisors = (Deque<Advisor>) Objects.requireNonNull(fields.getPropertyValue(fieldName));
        pendingAdvisors.clear();
        pendingAdvisors.add(index == 0 ? advisor : new RepetitionGuard(pendingAdvisors));
        // `pushAll` reverses advisors of equal order, and so would `chain.copy`.
        return DefaultAroundAdvisorChain.builder(chain.getObservationRegistry())
                .observationConvention((AdvisorObservationConvention) fields.getPropertyValue("observationConvention"))
                .pushAll(advisors.subList(index + 1, advisors.size()).reversed())
                .build();
    }

    /** Fails every repetition. */
    private static final class RepetitionGuard implements CallAdvisor, StreamAdvisor {

        private final Deque<Advisor> pendingAdvisors;

        RepetitionGuard(Deque<Advisor> pendingAdvisors) {
            this.pendingAdvisors = pendingAdvisors;
        }

        @Override
        public String getName() {
            return "TurnkeepRepetitionGuard";
        }

        @Override
        public int getOrder() {
            return HIGHEST_PRECEDENCE;
        }

        @Override
        public ChatClientResponse adviseCall(ChatClientRequest request, CallAdvisorChain chain) {
            throw rejectRepetition();
        }

        @Override
        public Flux<ChatClientResponse> adviseStream(ChatClientRequest request, StreamAdvisorChain chain) {
            return Flux.error(rejectRepetition());
        }

        private IllegalStateException rejectRepetition() {
            pendingAdvisors.add(this);
            return new IllegalStateException("This request has already run, and Spring AI would now skip its advisors."
                    + " Create a request for each attempt, for example inside Flux.defer.");
        }
    }
}
