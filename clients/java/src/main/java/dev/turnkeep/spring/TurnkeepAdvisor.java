package dev.turnkeep.spring;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.springframework.ai.chat.client.ChatClientRequest;
import org.springframework.ai.chat.client.ChatClientResponse;
import org.springframework.ai.chat.client.advisor.api.Advisor;
import org.springframework.ai.chat.client.advisor.api.CallAdvisor;
import org.springframework.ai.chat.client.advisor.api.CallAdvisorChain;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisor;
import org.springframework.ai.chat.client.advisor.api.StreamAdvisorChain;
import org.springframework.ai.chat.client.advisor.api.ToolAdvisor;
import org.springframework.ai.chat.memory.ChatMemory;
import reactor.core.publisher.Flux;
import reactor.core.publisher.Mono;
import reactor.core.scheduler.Schedulers;

/**
 * Adds the user's memories, the summary and the window to each prompt, and stores the question and its reply as one
 * turn. One instance serves all users: each request passes {@link #USER_ID} and {@link #CONVERSATION_ID}.
 */
public final class TurnkeepAdvisor implements CallAdvisor, StreamAdvisor {

    /** The id of the user. Required. */
    public static final String USER_ID = "turnkeep_user_id";

    /** The id of the conversation. Required. */
    public static final String CONVERSATION_ID = ChatMemory.CONVERSATION_ID;

    /** The agent that the conversation belongs to. */
    public static final String AGENT_ID = "turnkeep_agent_id";

    /** Your id for the turn. Reusing an id regenerates or edits that turn, and erases the later ones. */
    public static final String TURN_ID = "turnkeep_turn_id";

    /** The user's IANA time zone, as a string or a {@code ZoneId}. */
    public static final String TIMEZONE = "turnkeep_timezone";

    /** If true, memory is added but nothing is stored. */
    public static final String READ_ONLY = "turnkeep_read_only";

    private static final Log logger = LogFactory.getLog(TurnkeepAdvisor.class);

    private final TurnkeepClient client;
    private final ContextOptions options;

    private record AdvisedRequest(ChatClientRequest request, ConversationRef conversation, PendingTurn turn) {}

    public TurnkeepAdvisor(TurnkeepClient client, ContextOptions options) {
        this.client = client;
        this.options = options;
    }

    @Override
    public String getName() {
        return "TurnkeepAdvisor";
    }

    /** Precedes Spring AI's tool loop, so memory is read and written once for each request. */
    @Override
    public int getOrder() {
        return DEFAULT_CHAT_MEMORY_PRECEDENCE_ORDER;
    }

    @Override
    public ChatClientResponse adviseCall(ChatClientRequest request, CallAdvisorChain chain) {
        CallAdvisorChain remainder = AdvisorChains.detachCallsAfter(this, chain);
        AdvisedRequest advised = addMemory(request, chain.getCallAdvisors());
        ChatClientResponse response = remainder.nextCall(advised.request());
        advised.turn().recordResponse(response.chatResponse());
        advised.turn().finish(false).ifPresent(turn -> client.addTurn(advised.conversation(), turn));
        return response;
    }

    /** The stream completes only after its turn is stored, and fails if the turn cannot be stored. */
    @Override
    public Flux<ChatClientResponse> adviseStream(ChatClientRequest request, StreamAdvisorChain chain) {
        StreamAdvisorChain remainder = AdvisorChains.detachStreamsAfter(this, chain);
        return Mono.fromCallable(() -> addMemory(request, chain.getStreamAdvisors()))
                .subscribeOn(Schedulers.boundedElastic())
                .flatMapMany(advised -> remainder
                        .nextStream(advised.request())
                        .doOnNext(chunk -> advised.turn().recordResponse(chunk.chatResponse()))
                        .doOnCancel(() -> storeTurn(advised, true).subscribe(null, TurnkeepAdvisor::logFailure))
                        .concatWith(Mono.defer(() -> storeTurn(advised, false)).then(Mono.empty())));
    }

    private AdvisedRequest addMemory(ChatClientRequest request, List<? extends Advisor> advisors) {
        var parameters = AdvisorParameters.parse(request);
        var sections = PromptSections.split(request.prompt());
        if (!parameters.isReadOnly()) {
            TurnLimits.validateInput(sections.exchange());
        }
        var context =
                client.getContext(parameters.conversation(), sections.getQuestion(), parameters.turnId(), options);
        var messages = sections.insertContext(context, advisors.stream().anyMatch(this::mayReadQuestion));
        return new AdvisedRequest(
                request.mutate()
                        .prompt(request.prompt().mutate().messages(messages).build())
                        .build(),
                parameters.conversation(),
                new PendingTurn(sections.exchange(), parameters, context.readToken()));
    }

    /** A later advisor, such as one for RAG, may use the question as a query. The last one calls the model. */
    private boolean mayReadQuestion(Advisor advisor) {
        return advisor.getOrder() > getOrder()
                && advisor.getOrder() != LOWEST_PRECEDENCE
                && !(advisor instanceof ToolAdvisor || advisor instanceof ReadTokenAdvisor);
    }

    /** Starts the write at once. A subscriber that cancels does not interrupt it. */
    private Mono<Void> storeTurn(AdvisedRequest advised, boolean isInterrupted) {
        return advised.turn()
                .finish(isInterrupted)
                .map(turn -> CompletableFuture.runAsync(
                        () -> client.addTurn(advised.conversation(), turn), Schedulers.boundedElastic()::schedule))
                .map(write -> Mono.fromFuture(write, true))
                .orElseGet(Mono::empty);
    }

    /** The subscriber has cancelled, so no one receives {@code error}. A conflict is expected after an erasure. */
    private static void logFailure(Throwable error) {
        if (!(error instanceof TurnkeepException failure && failure.isConflict())) {
            logger.warn("The partial reply of a cancelled stream was not stored.", error);
        }
    }
}
