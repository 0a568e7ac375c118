package application;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;

/** Runs the README example whose class is in the property {@code spring.main.sources}. */
@EnableAutoConfiguration
class ExampleApplication {

    static void main(String[] arguments) {
        System.exit(SpringApplication.exit(SpringApplication.run(ExampleApplication.class, arguments)));
    }
}
