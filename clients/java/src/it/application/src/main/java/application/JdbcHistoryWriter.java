package application;

import org.springframework.ai.chat.memory.MessageWindowChatMemory;
import org.springframework.ai.chat.memory.repository.jdbc.JdbcChatMemoryRepository;
import org.springframework.ai.chat.messages.AssistantMessage;
import org.springframework.ai.chat.messages.UserMessage;
import org.springframework.core.io.ClassPathResource;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.jdbc.datasource.init.ResourceDatabasePopulator;

/** Writes a chat with Spring AI's own JDBC repository. Arguments: a JDBC URL, a conversation id, then the messages. */
final class JdbcHistoryWriter {

    private static final String SCHEMA = "org/springframework/ai/chat/memory/repository/jdbc/schema-postgresql.sql";

    private JdbcHistoryWriter() {}

    static void main(String[] arguments) {
        var dataSource = new DriverManagerDataSource(arguments[0]);
        new ResourceDatabasePopulator(new ClassPathResource(SCHEMA)).execute(dataSource);
        var repository =
                JdbcChatMemoryRepository.builder().dataSource(dataSource).build();
        var memory = MessageWindowChatMemory.builder()
                .chatMemoryRepository(repository)
                .build();
        for (int index = 2; index < arguments.length; index++) {
            String text = arguments[index];
            memory.add(arguments[1], index % 2 == 0 ? new UserMessage(text) : new AssistantMessage(text));
        }
    }
}
