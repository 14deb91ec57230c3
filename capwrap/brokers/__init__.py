"""What answers the agent at run time. A broker turns a request into a question for the mediator."""
