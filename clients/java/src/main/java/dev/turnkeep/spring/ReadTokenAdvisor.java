package dev.turnkeep.spring;

import java.util.Optional;
import org.springframework.ai.chat.client.ChatClientRequest;
import org.springframework.ai.chat.client.ChatClientResponse;
import org.springframework.ai.chat.client.advisor.api.CallAdvisor;
import org.springframework.ai.chat.client.advisor.api.CallAdvisorChain;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisor;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisorChain;
import org.springframework.ai.chat.model.ChatResponse;
import reactor.core.publisher.Flux;

/**
 * Links each reply to the {@link TurnkeepChatMemory#get} of its own request, through the reply's metadata. It has no
 * effect on a request that does not use that memory. The auto-configured {@code ChatClient.Builder} has this advisor.
 */
public final class ReadTokenAdvisor implements CallAdvisor, StreamAdvisor {

    static final String READ_TOKEN_KEY = "turnkeep_chat_memory_read_token";

    @Override
    public String getName() {
        return "TurnkeepReadTokenAdvisor";
    }

    /** Directly follows {@code MessageChatMemoryAdvisor}, so it starts on the thread that has read the memory. */
    @Override
    public int getOrder() {
        return DEFAULT_CHAT_MEMORY_PRECEDENCE_ORDER + 1;
    }

    @Override
    public ChatClientResponse adviseCall(ChatClientRequest request, CallAdvisorChain chain) {
        Optional<String> token = PendingReads.claimToken(request.prompt().getInstructions());
        if (token.isEmpty()) {
            return chain.nextCall(request);
        }
        ChatClientResponse response =
                AdvisorChains.detachCallsAfter(this, chain).nextCall(request);
        attachToken(response, token.get());
        return response;
    }

    @Override
    public Flux<ChatClientResponse> adviseStream(ChatClientRequest request, StreamAdvisorChain chain) {
        Optional<String> token = PendingReads.claimToken(request.prompt().getInstructions());
        if (token.isEmpty()) {
            return chain.nextStream(request);
        }
        return AdvisorChains.detachStreamsAfter(this, chain)
                .nextStream(request)
                .doOnNext(chunk -> attachToken(chunk, token.get()));
    }

    private static void attachToken(ChatClientResponse response, String token) {
        ChatResponse chatResponse = response.chatResponse();
        if (chatResponse != null) {
            chatResponse
                    .getResults()
                    .forEach(result -> result.getOutput().getMetadata().put(READ_TOKEN_KEY, token));
        }
    }
}
